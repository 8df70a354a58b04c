// The stable counting sort. The slots are cut into contiguous chunks, each with a histogram of its
// own in the scratch. A scan by expert, then by chunk, turns the counts into first rows, so the
// rows do not depend on the number of chunks.
#include "cpu/kernels.hpp"

#include <algorithm>
#include <numeric>

#include "core/math.hpp"
#include "cpu/groups.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kSlotsPerThread = 16384;

int padded_end(const Group& group, int padding) {
  return static_cast<int>(group.first_row + round_up<std::int64_t>(group.rows, padding));
}

/// Fills a Layout's groups. place(expert, first_row) gives that expert's number of rows.
template <class Place>
void build_groups(const Layout& layout, int experts, Place place) {
  Group* group = layout.groups;
  int row = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int rows = place(expert, row);
    if (rows == 0) continue;
    *group = {.first_row = row, .rows = rows, .weight_index = expert};
    row = padded_end(*group++, layout.padding);
  }
  std::fill(group, layout.groups + layout.max_groups, Group{.first_row = row});
}

}  // namespace

void run(const SortJob& job, Stream stream) {
  const std::int64_t experts = job.experts;
  const int chunks = std::min(team_size(stream, job.slots, std::max(kSlotsPerThread, experts)),
                              static_cast<int>(sort_scratch_size(job.experts) / experts));
  const auto for_each_slot = [&](auto visit) {
    parallel_for(chunks, chunks, [&](std::int64_t chunk) {
      std::int32_t* histogram = job.scratch + (chunk * experts);
      const auto end = static_cast<int>(job.slots * (chunk + 1) / chunks);
      for (auto slot = static_cast<int>(job.slots * chunk / chunks); slot < end; ++slot) {
        visit(histogram, slot, job.expert_of(slot));
      }
    });
  };

  std::fill_n(job.scratch, chunks * experts, 0);
  for_each_slot([](std::int32_t* counts, int /*slot*/, int expert) {
    if (expert >= 0) ++counts[expert];
  });
  build_groups(job.layout, job.experts, [&](int expert, int first_row) {
    int row = first_row;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      std::int32_t& entry = job.scratch[(chunk * experts) + expert];
      const int count = entry;
      entry = row;
      row += count;
    }
    return row - first_row;
  });
  for_each_slot([&](std::int32_t* next_row, int slot, int expert) {
    const int row = expert < 0 ? -1 : next_row[expert]++;
    if (row >= 0 && job.layout.row_slot != nullptr) job.layout.row_slot[row] = slot;
    if (job.layout.slot_row != nullptr) job.layout.slot_row[slot] = row;
  });
}

void run(const BatchJob& job, Stream /*stream*/) {
  build_groups(job.layout, job.experts, [&](int expert, int first_row) {
    const auto rows =
        static_cast<int>(std::clamp<std::int64_t>(job.counts.integer(expert), 0, job.capacity));
    std::int32_t* slots = job.layout.row_slot + first_row;
    std::iota(slots, slots + rows, expert * job.capacity);
    return rows;
  });
}

void run(const BlockViewJob& job, Stream /*stream*/) {
  const Layout& layout = job.layout;
  const auto mapped = [&](int expert) {
    return job.expert_map.data == nullptr ? expert
                                          : static_cast<int>(job.expert_map.integer(expert));
  };
  int end = 0;
  for (const Group& group : live_groups(layout)) {
    end = padded_end(group, layout.padding);
    std::fill(layout.row_slot + group.first_row + group.rows, layout.row_slot + end, job.sentinel);
    std::fill(job.expert_ids + (group.first_row / layout.padding),
              job.expert_ids + (end / layout.padding), mapped(group.weight_index));
  }
  std::fill(layout.row_slot + end, layout.row_slot + job.rows, job.sentinel);
  std::fill(job.expert_ids + (end / layout.padding), job.expert_ids + job.blocks,
            job.mark_unused ? -1 : mapped(0));
  *job.total = end;
  for (int slot = 0; layout.slot_row != nullptr && slot < job.sentinel; ++slot) {
    if (layout.slot_row[slot] >= 0) layout.slot_row[slot] = slot;
  }
}

}  // namespace evenmoe::detail::cpu
