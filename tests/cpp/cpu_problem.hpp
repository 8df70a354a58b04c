// A MatmulJob with the memory behind it, and its result in double precision.
#pragma once

#include <numeric>

#include "cpu_support.hpp"
#include "ops/operand.hpp"
#include "reference.hpp"
#include "stored_support.hpp"

namespace evenmoe::testing {

struct ProblemShape {
  Storage input;
  Storage weights;
  std::vector<int> group_rows;  ///< The last group of several takes its weights from the pool.
  int width = 0;
  int depth = 0;
  bool rows_are_depth = false;
  Activation activation = detail::kNoActivation;
};

/// Rows are gathered in reverse, and a row that no group has follows the last group.
class Problem {
 public:
  explicit Problem(const ProblemShape& shape)
      : rows(std::reduce(shape.group_rows.begin(), shape.group_rows.end())),
        shape_(shape),
        channels_(shape.width * (shape.activation.gated ? 2 : 1)),
        input_(shape.input, 1, rows, shape.depth, engine_),
        weights_(random_weights()),
        pool_(random_weights()),
        biases_(Floats::random(DType::kFloat16, 2 * kExperts * channels_, 1, engine_)),
        terms_(Floats::random(DType::kBFloat16, 2 * rows, 2, engine_)),
        row_slot_(rows) {
    int first = 0;
    for (const int count : shape.group_rows) {
      const bool pooled = first > 0 && first + count == rows;
      groups_.push_back(
          {.first_row = first,
           .rows = count,
           .weight_index = static_cast<int>(groups_.size() + 1) % kExperts,
           .source = pooled ? detail::WeightSource::kPool : detail::WeightSource::kParameters});
      first += count;
    }
    std::iota(row_slot_.rbegin(), row_slot_.rend(), 0);
    const detail::StoredStack pool = pool_.stored();
    job = {.layout = {.groups = groups_.data(),
                      .row_slot = row_slot_.data(),
                      .max_groups = static_cast<int>(groups_.size())},
           .max_rows = rows + 1,
           .input = input_.stored().first.elements,
           .input_encoding = input_.stored().first.encoding,
           .slots_per_input = 1,
           .weights = detail::as_weights(weights_.stored(), shape.rows_are_depth),
           .pool = {.data = pool.first.elements.data,
                    .expert_stride = pool.expert_stride,
                    .experts = kExperts,
                    .scales = pool.first.encoding.scales.data,
                    .scales_expert_stride = pool.first.encoding.scales_expert_stride},
           .activation = shape.activation,
           .width = shape.width,
           .depth = shape.depth};
  }

  void add_bias() {
    job.bias = job.pool.bias = detail::as_matrix(biases_.view({2 * kExperts, channels_}));
    job.pool.bias.data = static_cast<cpu::Float16*>(job.bias.data) + (kExperts * channels_);
  }

  void add_terms() {
    const detail::Matrix both = detail::as_matrix(terms_.view({rows, 2}));
    job.terms = {.betas = both, .gammas = both, .alpha = 0.7F};
    job.terms.gammas.data = static_cast<cpu::BFloat16*>(both.data) + 1;
  }

  /// What the activation takes, in the weights' order of channels.
  [[nodiscard]] std::vector<double> channels(int row) const {
    const detail::Group& group = *std::ranges::find_if(
        groups_, [row](const detail::Group& next) { return row < next.first_row + next.rows; });
    const Stack& stack = group.source == detail::WeightSource::kPool ? pool_ : weights_;
    const int expert = group.weight_index;
    std::vector<double> sums(channels_);
    for (int n = 0; n < channels_; ++n) {
      for (int k = 0; k < shape_.depth; ++k) {
        sums[n] += input_.value(0, row_slot_[row], k) *
                   (shape_.rows_are_depth ? stack.value(expert, k, n) : stack.value(expert, n, k));
      }
      if (job.bias.data != nullptr) {
        sums[n] += cpu::float_at(job.bias_of(group.source), expert, n) * term(job.terms.betas, row);
      }
      sums[n] *= job.terms.alpha;
    }
    return sums;
  }

  /// [rows, width]
  [[nodiscard]] std::vector<double> expected() const {
    std::vector<double> values;
    for (int row = 0; row < rows; ++row) {
      for (const double value : activate(job.activation, channels(row))) {
        values.push_back(value * term(job.terms.gammas, row));
      }
    }
    return values;
  }

  /// The error of fp32 sums, which adds up like a random walk, and of what follows them.
  [[nodiscard]] double bound() const {
    return (8 + (2 * std::sqrt(shape_.depth))) * unit_roundoff(DType::kFloat32);
  }

  /// Returns the groups' rows of the output, after checking that no other was written.
  std::vector<double> run(const cpu::Routines& routines, int threads = 1) {
    output.assign(std::int64_t{job.max_rows} * job.width * size_of(job.output_dtype), kUnwritten);
    job.output = output.data();
    job.scratch = matmul_scratch();
    cpu::matmul(job, routines, {.threads = threads});
    EXPECT_TRUE(std::all_of(output.end() - (std::ssize(output) / job.max_rows), output.end(),
                            [](std::uint8_t byte) { return byte == kUnwritten; }));
    return values_of(output.data(), job.output_dtype, rows * job.width);
  }

  static std::vector<double> values_of(const void* data, DType dtype, int count) {
    std::vector<double> values(count);
    for (int at = 0; at < count; ++at) values[at] = detail::read_float(data, dtype, at);
    return values;
  }

  static constexpr std::uint8_t kUnwritten = 0xFF;

  int rows;
  detail::MatmulJob job;
  std::vector<std::uint8_t> output;

 private:
  static constexpr int kExperts = 2;

  static double term(const detail::Matrix& terms, int row) {
    return terms.data == nullptr ? 1 : cpu::float_at(terms, row);
  }

  Stack random_weights() {
    if (shape_.rows_are_depth) return {shape_.weights, kExperts, shape_.depth, channels_, engine_};
    return {shape_.weights, kExperts, channels_, shape_.depth, engine_};
  }

  std::mt19937 engine_{1};
  ProblemShape shape_;
  int channels_;
  Stack input_;
  Stack weights_;
  Stack pool_;
  Floats biases_;
  Floats terms_;
  std::vector<std::int32_t> row_slot_;
  std::vector<detail::Group> groups_;
};

}  // namespace evenmoe::testing
