// Adds an adapter's update to a product, and hands the sums to the matmul's own epilogue.
#include "cpu/kernels.hpp"

#include <algorithm>
#include <array>

#include "cpu/processor.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kElementsPerThread = 1 << 15;
/// The columns of an output row that are finished together.
constexpr int kChunk = 512;
using Channels = std::array<float, std::size_t{2} * kChunk>;

void update_row(const UpdateJob& job, const Routines& routines, std::int64_t row) {
  static constexpr Channels kNoBias{};
  const auto at = [&](const void* matrix, std::int64_t width, std::int64_t column) {
    return static_cast<std::byte*>(const_cast<void*>(matrix)) +
           (((row * width) + column) * size_of(job.dtype));
  };
  Channels sums{};
  Channels terms{};
  const auto add = [&](int channel, int count, float* to) {
    routines.load_input(at(job.base, job.channels(), channel), 1, count, to);
    routines.load_input(at(job.update, job.channels(), channel), 1, count, terms.data());
    for (int n = 0; n < count; ++n) to[n] += terms[n];
  };
  for (int column = 0; column < job.width; column += kChunk) {
    const int count = std::min(kChunk, job.width - column);
    if (job.activation.interleaved) {
      add(2 * column, 2 * count, sums.data());
    } else {
      add(column, count, sums.data());
      if (job.activation.gated) add(job.width + column, count, &sums[kChunk]);
    }
    const bool kept = job.pre_activation != nullptr;
    routines.finish(
        {.accumulators = sums.data(),
         .bias = kNoBias.data(),
         .output = at(job.output, job.width, column),
         .pre_activation = kept ? at(job.pre_activation, job.channels(), column) : nullptr,
         .output_stride = job.width,
         .rows = 1,
         .width = count,
         .up_column = kChunk,
         .activation = job.activation});
  }
}

}  // namespace

void run(const UpdateJob& job, Stream stream) {
  const Routines& routines = widest_routines(DType::kFloat32).isa().widened(job.dtype);
  const int threads =
      team_size(stream, std::int64_t{job.max_rows} * job.channels(), kElementsPerThread);
  parallel_for(threads, job.max_rows, [&](std::int64_t row) {
    if (job.layout.group_of(static_cast<int>(row)) != nullptr) update_row(job, routines, row);
  });
}

}  // namespace evenmoe::detail::cpu
