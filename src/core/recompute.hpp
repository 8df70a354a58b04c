// The slow way to a matmul's sums, in fp32 and an element at a time, for those that overflowed
// fp16.
//
// It is written once for a team of any size: a block on a GPU, and one thread on the CPU. A team
// has rank() and size(), all(flag), which is also a barrier, and activate(activation, gate, up).
#pragma once

#include <cstdint>

#include "core/jobs/forward.hpp"
#include "core/math.hpp"

namespace evenmoe::detail {

/// The part of a channel's sum over `count` of the depth from `first` on, of which input(k) gives
/// the k-th. The bias goes with the first part.
template <class Input>
EVENMOE_HOST_DEVICE float channel_sum(const MatmulJob& job, WeightSource source, int expert,
                                      int channel, int first, int count, const Input& input) {
  const StoredMatrix weights = job.stored_weights(source, expert);
  const Matrix& bias = job.bias_of(source);
  const bool swap = job.weights.rows_are_depth;
  float sum = 0;
  EVENMOE_ROLLED
  for (int k = 0; k < count; ++k) {
    sum =
        fmaf(input(k), weights.value(swap ? first + k : channel, swap ? channel : first + k), sum);
  }
  if (first > 0 || bias.data == nullptr) return sum;
  return sum + read_float(bias.data, bias.dtype, bias.offset(expert, channel));
}

/// A channel's whole sum for one row of the job's input.
EVENMOE_HOST_DEVICE float channel_sum(const MatmulJob& job, WeightSource source, int expert,
                                      int channel, std::int64_t row) {
  const StoredMatrix input = job.stored_input();
  return channel_sum(job, source, expert, channel, 0, job.depth,
                     [&](int k) { return input.value(row, k); });
}

/// One token of a RecomputeJob. It gives up at the first value that is not finite in fp32 either.
template <class Team>
class Recomputation {
 public:
  static constexpr int kTile = 512;

  /// The team's own.
  struct Scratch {
    float inputs[kTile];
    float sums[kTile];
  };

  EVENMOE_HOST_DEVICE Recomputation(const RecomputeJob& job, std::int64_t token, const Team& team,
                                    Scratch& scratch)
      : job_(job), token_(token), team_(team), scratch_(scratch), sums_(sums_of(job, token)) {}

  /// The sums of these columns. round(value) gives an fp16 code.
  template <class Round>
  EVENMOE_HOST_DEVICE void mend(int begin, int end, const Round& round) const {
    if (sums_ == nullptr || sums_are_finite(begin, end - begin) || !token_is_finite()) return;
    for (int first = begin; first < end; first += kTile) {
      const int count = tile_length(end - first);
      if (sums_are_finite(first, count)) continue;
      if (!add_picks(first, count)) return;
      for (int at = team_.rank(); at < count; at += team_.size()) {
        if (!is_finite_fp16(sums_[first + at])) sums_[first + at] = round(scratch_.sums[at]);
      }
    }
  }

  /// All of the token's part of the job.
  template <class Round>
  EVENMOE_HOST_DEVICE void run(const Round& round) const {
    const int width = job_.last.width;
    mend(0, width, round);
    if (job_.out.data == nullptr) return;
    team_.all(true);
    auto* const out = static_cast<std::uint16_t*>(job_.out.data) + job_.out.offset(token_, 0);
    for (int at = team_.rank(); at < width; at += team_.size())
      out[at] = sums_ == nullptr ? 0 : sums_[at];
  }

 private:
  /// Null for a token without picks, if the sums replace rows.
  EVENMOE_HOST_DEVICE static std::uint16_t* sums_of(const RecomputeJob& job, std::int64_t token) {
    if (job.sums.data != nullptr)
      return static_cast<std::uint16_t*>(job.sums.data) + job.sums.offset(token, 0);
    const std::int64_t row = first_row_of(job.slot_row, token, job.top_k);
    return row < 0 ? nullptr
                   : static_cast<std::uint16_t*>(job.last.output) + (row * job.last.width);
  }

  EVENMOE_HOST_DEVICE static int tile_length(int rest) { return rest < kTile ? rest : kTile; }

  [[nodiscard]] EVENMOE_HOST_DEVICE bool sums_are_finite(int first, int count) const {
    constexpr int kCodes = 8;
    struct alignas(2 * kCodes) Piece {
      std::uint16_t codes[kCodes];
    };
    const int pieces = is_aligned(sums_ + first, sizeof(Piece)) ? count / kCodes : 0;
    unsigned faults = 0;
    for (int at = team_.rank(); at < pieces; at += team_.size()) {
      const Piece piece = reinterpret_cast<const Piece*>(sums_ + first)[at];
      for (const std::uint16_t code : piece.codes) faults |= is_finite_fp16(code) ? 0 : 1;
    }
    for (int at = (pieces * kCodes) + team_.rank(); at < count; at += team_.size())
      faults |= is_finite_fp16(sums_[first + at]) ? 0 : 1;
    return team_.all(faults == 0);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE bool token_is_finite() const {
    const StoredMatrix x = job_.first.stored_input();
    bool finite = true;
    for (int k = team_.rank(); finite && k < job_.first.depth; k += team_.size())
      finite = is_finite(x.value(token_, k));
    return team_.all(finite);
  }

  /// Leaves these columns' sums in the scratch, or says that they cannot be had.
  [[nodiscard]] EVENMOE_HOST_DEVICE bool add_picks(int first, int count) const {
    const MatmulJob& last = job_.last;
    const Matrix& weights = job_.weights;
    for (int at = team_.rank(); at < count; at += team_.size()) scratch_.sums[at] = 0;
    for (int pick = 0; pick < job_.top_k; ++pick) {
      const std::int64_t id = job_.ids.integer_at(job_.ids.offset(token_, pick));
      if (id < 0 || id >= last.weights.experts) continue;
      const auto expert = static_cast<int>(id);
      const float weight = weights.data == nullptr ? 1
                                                   : read_float(weights.data, weights.dtype,
                                                                weights.offset(token_, pick));
      for (int start = 0; start < last.depth; start += kTile) {
        const int depth = tile_length(last.depth - start);
        if (!team_.all(is_finite(weight)) || !stage_inputs(pick, expert, start, depth))
          return false;
        for (int at = team_.rank(); at < count; at += team_.size()) {
          if (is_finite_fp16(sums_[first + at]) || !is_finite(scratch_.sums[at])) continue;
          const float sum = channel_sum(last, WeightSource::kParameters, expert, first + at, start,
                                        depth, [&](int k) { return scratch_.inputs[k]; });
          scratch_.sums[at] = fmaf(weight, sum, scratch_.sums[at]);
        }
      }
    }
    return true;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE bool stage_inputs(int pick, int expert, int start,
                                                      int count) const {
    const std::int64_t slot = (token_ * job_.top_k) + pick;
    const std::int64_t row = job_.slot_row == nullptr ? slot : job_.slot_row[slot];
    const StoredMatrix stored = job_.last.stored_input();
    bool finite = true;
    for (int k = team_.rank(); finite && k < count; k += team_.size()) {
      float value = stored.value(row, start + k);
      if (!is_finite(value) && job_.first.width > 0) value = activation_at(expert, start + k);
      scratch_.inputs[k] = value;
      finite = is_finite(value);
    }
    return team_.all(finite);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float activation_at(int expert, int column) const {
    const MatmulJob& first = job_.first;
    const Activation& activation = first.activation;
    const auto sum = [&](int channel) {
      return channel_sum(first, WeightSource::kParameters, expert, channel, token_);
    };
    const bool alternate = activation.gated && activation.interleaved;
    const int gate = alternate ? 2 * column : column;
    const float up = activation.gated ? sum(gate + (alternate ? 1 : first.width)) : 0;
    return team_.activate(activation, sum(gate), up);
  }

  const RecomputeJob& job_;
  std::int64_t token_;
  const Team& team_;
  Scratch& scratch_;
  std::uint16_t* sums_;
};

}  // namespace evenmoe::detail
