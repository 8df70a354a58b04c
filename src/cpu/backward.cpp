// The backward pass's walks over rows. Each sum is one thread's, in a fixed order.
#include "cpu/backward.hpp"

#include <array>

#include "cpu/elements.hpp"
#include "cpu/groups.hpp"
#include "cpu/matmul.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kElementsPerThread = 1 << 15;
/// The columns of a bias's gradient that are summed together.
constexpr int kBiasColumns = 512;

float weight_of(const RowWeights& weights, const Layout& layout, int row) {
  if (weights.matrix.data == nullptr) return 1;
  return float_at({.data = weights.matrix.data, .row_stride = 1, .dtype = weights.matrix.dtype},
                  weights.offset_of(layout, row));
}

double bias_dot(const MatmulJob& down, int input, const Group& group) {
  double sum = 0;
  for (int n = 0; n < down.depth; ++n) {
    sum += double{float_at(down.input, input, n)} *
           float_at(down.bias_of(group.source), group.weight_index, n);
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
  const MatmulJob& down = job.down;
  const bool biased = down.bias.data != nullptr;
  const int parts = dot_parts(down.width);
  const std::int64_t elements = std::int64_t{down.max_rows} * (parts + (biased ? down.depth : 0));
  parallel_for(team_size(stream, elements, kElementsPerThread), down.max_rows,
               [&](std::int64_t at) {
                 const auto entry = static_cast<int>(at);
                 const int row = job.row_of(entry);
                 double sum = 0;
                 if (const Group group = group_with_row(down.layout, row); group.rows > 0) {
                   for (int part = 0; part < parts; ++part)
                     sum += job.dots[(std::int64_t{row} * parts) + part];
                   if (biased) sum += bias_dot(down, job.input_of(entry), group);
                 }
                 job.out[entry] = static_cast<float>(sum);
               });
}

void bias_gradient(const BiasGradientJob& job, Stream stream) {
  const std::span<const Group> groups = groups_from(job.layout, job.out.source);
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
