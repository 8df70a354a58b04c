// The backward pass's walks over rows. Each sum is one thread's, in a fixed order.
#include "cpu/backward.hpp"

#include <array>

#include "cpu/elements.hpp"
#include "cpu/matmul.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kElementsPerThread = 1 << 15;
/// The columns of a bias's gradient that are summed together.
constexpr int kBiasColumns = 512;

float weight_of(const RowWeights& weights, const Layout& layout, int row) {
  if (weights.matrix.data == nullptr) return 1;
  const int slot = layout.row_slot[row];
  return float_at(weights.matrix, slot / weights.top_k, slot % weights.top_k);
}

double bias_dot(const RoutingGradientJob& job, int token, int expert) {
  double sum = 0;
  for (int n = 0; n < job.width; ++n) {
    sum += double{float_at(job.grad_out, token, n)} * float_at(job.down_bias, expert, n);
  }
  return sum;
}

template <class T>
void sum_columns(const BiasGradientJob& job, const Group& group, int expert, int first) {
  const Matrix& rows = job.rows.matrix;
  const int columns = std::min(kBiasColumns, job.rows.width - first);
  std::array<float, kBiasColumns> sums{};
  for (int row = group.first_row; row < group.first_row + group.rows; ++row) {
    const float weight = weight_of(job.weights, job.layout, row);
    const T* from =
        static_cast<const T*>(rows.data) + rows.offset(job.rows.row_of(job.layout, row), first);
    for (int n = 0; n < columns; ++n) sums[n] += weight * to_float(from[n * rows.column_stride]);
  }
  const Matrix out{.data = job.out.data,
                   .row_stride = job.out.expert_elements,
                   .column_stride = 1,
                   .dtype = job.out.dtype};
  for (int n = 0; n < columns; ++n) {
    if (job.out.accumulate) sums[n] += float_at(out, expert, first + n);
    set_float(out, expert, first + n, sums[n]);
  }
}

}  // namespace

void down_backward(const DownBackwardJob& job, const Routines& routines, Stream stream) {
  matmul(job.matmul, routines, stream);
  const Layout& layout = job.matmul.layout;
  const std::span<const Group> groups = live_groups(layout);
  const std::int64_t rows = end_row(groups);
  const int threads = team_size(stream, rows * job.matmul.width, kElementsPerThread);
  run_team(threads, [&](int thread, int team) {
    const auto begin = static_cast<int>(rows * thread / team);
    const auto end = static_cast<int>(rows * (thread + 1) / team);
    for (const Group& group : groups) {
      const int stop = std::min(end, group.first_row + group.rows);
      for (int row = std::max(begin, group.first_row); row < stop; ++row) {
        routines.activation_backward(job, row, weight_of(job.weights, layout, row));
      }
    }
  });
}

void routing_gradient(const RoutingGradientJob& job, Stream stream) {
  const SortJob& sort = job.sort;
  const bool biased = job.down_bias.data != nullptr;
  const std::int64_t elements = std::int64_t{sort.slots} * (job.parts + (biased ? job.width : 0));
  parallel_for(team_size(stream, elements, kElementsPerThread), sort.slots, [&](std::int64_t at) {
    const auto slot = static_cast<int>(at);
    const std::int64_t row = sort.layout.slot_row[slot];
    double sum = 0;
    if (row >= 0) {
      for (int part = 0; part < job.parts; ++part) sum += job.dots[(row * job.parts) + part];
      if (biased) sum += bias_dot(job, slot / sort.top_k, sort.expert_of(slot));
    }
    job.out[slot] = static_cast<float>(sum);
  });
}

void bias_gradient(const BiasGradientJob& job, Stream stream) {
  const std::span<const Group> groups = live_groups(job.layout);
  const std::int64_t experts = job.out.experts;
  const int threads =
      team_size(stream, (end_row(groups) + experts) * job.rows.width, kElementsPerThread);
  // Experts vary fastest, so that a crowded one is shared among the threads.
  parallel_for(threads, experts * ceil_div(job.rows.width, kBiasColumns), [&](std::int64_t task) {
    const auto expert = static_cast<int>(task % experts);
    const Group group = group_of(groups, expert);
    if (group.rows == 0 && job.out.accumulate) return;
    with_float_type(job.rows.matrix.dtype, [&]<class T>(T) {
      sum_columns<T>(job, group, expert, static_cast<int>(task / experts) * kBiasColumns);
    });
  });
}

}  // namespace evenmoe::detail::cpu
