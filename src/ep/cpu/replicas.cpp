#include <cstring>
#include <span>

#include "ep/cpu/jobs.hpp"

namespace evenmoe::detail::cpu {
namespace {

/// Calls step(expert, slot, bytes) on matching blocks of each, by ascending entry of the table.
template <class Step>
void for_each_slot(const Replicating& job, Stream stream, Step step) {
  for (int entry = 0; entry < job.table.entries; ++entry) {
    const int expert = job.table.expert_at(entry);
    if (expert < 0) continue;
    for (const SlotTensor& tensor : std::span(job.tensors, job.count)) {
      for_each_block(stream, tensor.bytes, [&](std::int64_t offset, std::int64_t bytes) {
        step(tensor.experts.row(expert) + offset, tensor.slot(job.table, entry) + offset, bytes);
      });
    }
  }
}

}  // namespace

void run(const FillSlotsJob& job, Stream stream) {
  for_each_slot(job, stream, [](const std::byte* expert, std::byte* slot, std::int64_t bytes) {
    std::memcpy(slot, expert, bytes);
  });
}

void run(const AddSlotsJob& job, Stream stream) {
  for_each_slot(job, stream, [](std::byte* expert, const std::byte* slot, std::int64_t bytes) {
    auto* sums = reinterpret_cast<float*>(expert);
    const auto* terms = reinterpret_cast<const float*>(slot);
    for (std::size_t at = 0; at < bytes / sizeof(float); ++at) sums[at] += terms[at];
  });
}

void run(const ClearSlotsJob& job, Stream stream) {
  for_each_slot(job, stream, [](const std::byte* /*expert*/, std::byte* slot, std::int64_t bytes) {
    std::memset(slot, 0, bytes);
  });
}

}  // namespace evenmoe::detail::cpu
