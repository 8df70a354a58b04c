// What comes before and after a general matmul. Each output is one thread's sum, in a fixed order.
#include "cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "cpu/groups.hpp"
#include "cpu/processor.hpp"
#include "cpu/results.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kElementsPerThread = 1 << 15;
/// The columns of an output row that are summed together.
constexpr int kChunk = 512;

/// Computes output rows on one thread's stack.
class Finisher {
 public:
  Finisher(const FinishJob& job, const IsaRoutines& routines)
      : job_(&job),
        matmul_(&job.matmul),
        routines_(&routines),
        groups_(live_groups(job.matmul.layout)),
        encoder_(job.encoder, job.out, job.matmul.output_dtype, job.matmul.width) {}

  void compute(std::int64_t token) {
    const auto own = static_cast<std::int32_t>(token);
    const std::span<const std::int32_t> rows =
        job_->top_k == 0 ? std::span(&own, 1)
                         : std::span<const std::int32_t>(
                               matmul_->layout.slot_row + (token * job_->top_k), job_->top_k);
    if (job_->top_k == 0 && group_with(own) == nullptr) return;
    const bool in_place = matmul_->partials == nullptr && job_->out == matmul_->output;
    if (in_place && std::ranges::max(rows) >= 0) return;

    for (int column = 0; column < matmul_->width; column += kChunk) {
      const int count = std::min(kChunk, matmul_->width - column);
      std::fill_n(total_.begin(), count, 0.0F);
      for (std::size_t pick = 0; pick < rows.size(); ++pick) {
        const int row = rows[pick];
        const Group* group = group_with(row);
        if (group == nullptr) continue;
        if (matmul_->partials != nullptr) {
          finish_partials(*group, row, column, count);
        } else {
          const bool by_slot = matmul_->output_by_slot && job_->top_k > 0;
          read_output(by_slot ? static_cast<int>((token * job_->top_k) + pick) : row, column,
                      count);
        }
        for (int n = 0; n < count; ++n) total_[n] += values_[n];
      }
      encoder_.store(total_.data(), token, column, count);
    }
  }

  void publish() const { encoder_.publish(); }

 private:
  /// Null if the row is in none.
  [[nodiscard]] const Group* group_with(int row) const {
    const auto after = std::ranges::upper_bound(groups_, row, {}, &Group::first_row);
    if (after == groups_.begin()) return nullptr;
    const Group& group = *(after - 1);
    return row < group.first_row + group.rows ? &group : nullptr;
  }

  void finish_partials(const Group& group, int row, int column, int count) {
    const MatmulJob& job = *matmul_;
    const AccumulatorLayout layout(job, column, count);
    std::fill_n(accumulators_.begin(), layout.columns(), 0.0F);
    for (std::int64_t split = 0; split < job.splits; ++split) {
      const float* partials = job.partials + (((split * job.max_rows) + row) * job.channels());
      for (int first = 0; first < layout.columns(); first += layout.range_pitch) {
        const float* range = partials + layout.channel_of(first);
        for (int n = 0; n < layout.range_channels; ++n) accumulators_[first + n] += range[n];
      }
    }
    load_bias(job, group, layout, bias_.data());
    routines_->widened(DType::kFloat32)
        .finish({.accumulators = accumulators_.data(),
                 .bias = bias_.data(),
                 .output = values_.data(),
                 .rows = 1,
                 .width = count,
                 .up_column = layout.range_pitch,
                 .activation = job.activation,
                 .factors = factors_of(job, row)});
  }

  void read_output(int row, int column, int count) {
    const MatmulJob& job = *matmul_;
    StoredMatrix output{.elements = {.data = job.output,
                                     .row_stride = job.width,
                                     .column_stride = 1,
                                     .dtype = job.output_dtype}};
    if (job.encoder.mx_scales != nullptr) {
      output.encoding = {.format = Format::kMxfp8,
                         .scales = {.data = job.encoder.mx_scales,
                                    .row_stride = ceil_div(job.width, kMxBlock),
                                    .column_stride = 1,
                                    .dtype = DType::kUInt8}};
    }
    routines_->load_row(output, row, column, count, values_.data());
    if (job.encoder.expected_scale == nullptr) return;
    const float scale = *job.encoder.expected_scale;
    for (int n = 0; n < count; ++n) values_[n] *= scale;
  }

  const FinishJob* job_;
  const MatmulJob* matmul_;
  const IsaRoutines* routines_;
  std::span<const Group> groups_;
  RowEncoder encoder_;
  std::array<float, std::size_t{2} * kChunk> accumulators_{};
  std::array<float, std::size_t{2} * kChunk> bias_{};
  std::array<float, kChunk> values_{};
  std::array<float, kChunk> total_{};
};

}  // namespace

void run(const GroupsJob& job, Stream /*stream*/) {
  const Layout& layout = job.layout;
  int end = 0;
  int count = 0;
  for (int expert = 0; expert < job.experts && count < layout.max_groups; ++expert) {
    const int first = end;
    end = job.ends.data == nullptr
              ? first + (job.max_rows / job.experts)
              : std::clamp<std::int64_t>(job.ends.integer(expert), first, job.max_rows);
    if (end == first) continue;
    layout.groups[count++] = {.first_row = first, .rows = end - first, .weight_index = expert};
  }
  std::fill(layout.groups + count, layout.groups + layout.max_groups, Group{.first_row = end});
  if (layout.claims != nullptr) std::fill_n(layout.claims, kClaimCounters, 0);

  for (int row = 0; job.row_slot.data != nullptr && row < job.max_rows; ++row) {
    layout.row_slot[row] =
        std::clamp<std::int64_t>(job.row_slot.integer(row), 0, std::max(job.slots - 1, 0));
  }
  for (int slot = 0; layout.slot_row != nullptr && slot < job.slots; ++slot) {
    const std::int64_t row = job.slot_row.data == nullptr ? slot : job.slot_row.integer(slot);
    layout.slot_row[slot] = row >= 0 && row < end ? static_cast<int>(row) : -1;
  }
}

void run(const FinishJob& job, Stream stream) {
  const IsaRoutines& routines = widest_routines(DType::kFloat32).isa();
  const std::int64_t elements = job.rows * std::max(job.top_k, 1) * job.matmul.width;
  run_team(team_size(stream, elements, kElementsPerThread), [&](int thread, int team) {
    Finisher finisher(job, routines);
    const std::int64_t end = job.rows * (thread + 1) / team;
    for (std::int64_t row = job.rows * thread / team; row < end; ++row) finisher.compute(row);
    finisher.publish();
  });
}

}  // namespace evenmoe::detail::cpu
