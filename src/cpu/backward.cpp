// The backward pass's walks over rows. Each sum is one thread's, in a fixed order.
#include "cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/recompute.hpp"
#include "cpu/elements.hpp"
#include "cpu/groups.hpp"
#include "cpu/processor.hpp"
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
    if (weight == 0) continue;
    const T* from =
        static_cast<const T*>(rows.data) + rows.offset(job.rows.row_of(job.layout, row), first);
    for (int n = 0; n < columns; ++n) {
      const float value = to_float(from[n * rows.column_stride]);
      sums[n] += value == 0 ? 0 : weight * value;
    }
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

/// One row of a DownBackwardJob, once its matmul is done.
template <class T>
class BackwardRow {
 public:
  BackwardRow(const DownBackwardJob& job, const Group& group, int row)
      : job_(&job),
        group_(&group),
        row_(row),
        weight_(weight_of(job.weights, job.matmul.layout, row)),
        output_(row_in<T>(job.matmul.output, job.matmul.width)),
        dots_(row_in<float>(job.dots, dot_parts(job.matmul.width))) {}

  void finish(const Routines& routines, bool repairs) const {
    const float scale = std::is_same_v<T, Float16> && repairs ? fit_gradient() : 1;
    const bool quantized = job_->quantized.elements != nullptr;
    double dot = 0;
    for (int n = 0; quantized && n < width(); ++n)
      dot += double{to_float(output_[n])} * job_->quantized_at(row_, n);
    routines.activation_backward(*job_, row_, weight_, scale);
    if (quantized) dots_[0] = static_cast<float>(dot * scale);
    for (int n = 0; quantized && n < width(); ++n)
      output_[n] = from_float<T>(weight_ * job_->quantized_at(row_, n));

    const bool finite = is_finite(weight_) && is_finite(dots_[0]);
    const bool dead = weight_ == 0 || job_->has_scales_of_zeros(row_) ||
                      (!finite && all_inputs([](float v) { return v == 0; }));
    job_->live_slots[row_] = dead ? job_->dead_slot() : job_->slot_of(row_);
    if (!dead) return;
    const int channels = job_->activation.gated ? 2 * width() : width();
    std::ranges::fill(output_, T{});
    std::ranges::fill(row_in<T>(job_->grad_pre_activation, channels), T{});
    if (!is_finite(dots_[0])) dots_[0] = 0;
  }

 private:
  template <class Element>
  [[nodiscard]] std::span<Element> row_in(void* matrix, std::size_t length) const {
    return {static_cast<Element*>(matrix) + (row_ * length), length};
  }

  [[nodiscard]] int width() const { return job_->matmul.width; }

  template <class Predicate>
  [[nodiscard]] bool all_inputs(const Predicate& holds) const {
    const int input = job_->input_of(row_);
    for (int k = 0; k < job_->matmul.depth; ++k) {
      if (!holds(float_at(job_->matmul.input, input, k))) return false;
    }
    return true;
  }

  /// If the activation's gradient has overflowed, stores it over the power of two that is returned.
  [[nodiscard]] float fit_gradient() const {
    constexpr int kLargestExponent = 14;
    const auto fits = [](T value) { return is_finite_fp16(static_cast<std::uint16_t>(value)); };
    if (std::ranges::count_if(output_, fits) == width() || !all_inputs(is_finite)) return 1;
    const auto exact = [&](int n) {
      if (fits(output_[n])) return to_float(output_[n]);
      return channel_sum(job_->matmul, group_->source, group_->weight_index, n,
                         job_->input_of(row_));
    };
    float largest = 1;
    for (int n = 0; n < width(); ++n) {
      const float value = exact(n);
      if (!is_finite(value)) return 1;
      largest = std::max(largest, std::abs(value));
    }
    const float scale = power_of_two(std::ilogb(largest) - kLargestExponent);
    for (int n = 0; n < width(); ++n) output_[n] = from_float<T>(exact(n) / scale);
    return scale;
  }

  const DownBackwardJob* job_;
  const Group* group_;
  int row_;
  float weight_;
  std::span<T> output_;
  std::span<float> dots_;
};

void finish_rows(const DownBackwardJob& job, const Routines& routines, bool repairs,
                 Stream stream) {
  const std::span<const Group> groups = live_groups(job.matmul.layout);
  const std::int64_t rows = end_row(groups);
  const int threads = team_size(stream, rows * job.matmul.width, kElementsPerThread);
  run_team(threads, [&](int thread, int team) {
    const auto begin = static_cast<int>(rows * thread / team);
    const auto end = static_cast<int>(rows * (thread + 1) / team);
    for (const Group& group : groups) {
      const int stop = std::min(end, group.first_row + group.rows);
      for (int row = std::max(begin, group.first_row); row < stop; ++row) {
        with_float_type(job.matmul.output_dtype, [&]<class T>(T) {
          BackwardRow<T>(job, group, row).finish(routines, repairs);
        });
      }
    }
  });
}

}  // namespace

void down_backward(const DownBackwardJob& job, const Routines& routines, Stream stream) {
  matmul(job.matmul, routines, stream);
  finish_rows(job, routines, /*repairs=*/true, stream);
}

void run(const ActivationBackwardJob& job, Stream stream) {
  finish_rows(job.down, widest_routines(job.down.matmul.input.dtype), /*repairs=*/false, stream);
}

void run(const RowWeightsJob& job, Stream /*stream*/) {
  for (const Group& group : live_groups(job.layout)) {
    for (int row = group.first_row; row < group.first_row + group.rows; ++row)
      job.out[row] = weight_of(job.weights, job.layout, row);
  }
}

void run(const RoutingGradientJob& job, Stream stream) {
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

void run(const BiasGradientJob& job, Stream stream) {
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

void run(const RoundGradientJob& job, Stream stream) {
  const std::int64_t count = job.from.expert_elements;
  const int threads = team_size(stream, job.from.experts * count, kElementsPerThread);
  parallel_for(threads, job.from.experts, [&](std::int64_t expert) {
    with_float_type(job.dtype, [&]<class T>(T) {
      const float* from = static_cast<const float*>(job.from.data) + (expert * count);
      std::transform(from, from + count, static_cast<T*>(job.to) + (expert * count),
                     [](float value) { return from_float<T>(value); });
    });
  });
}

}  // namespace evenmoe::detail::cpu
