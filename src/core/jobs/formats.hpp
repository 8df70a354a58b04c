// What the conversions between formats ask of a backend. See forward.hpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/formats/stored.hpp"
#include "core/layout.hpp"

namespace evenmoe::detail {

/// Writes `to`, in the standard layout and contiguous, from plain floats of any strides.
struct QuantizeJob {
  StoredStack from;
  StoredStack to;
  bool round_scales_up = true;                       ///< For MX.
  ScaleFormat scale_format = ScaleFormat::kFloat32;  ///< For the others.
  void* scratch = nullptr;                           ///< For a matrix's amax: four bytes each.
  // Only for Format::kFp8Row, and one matrix.
  Layout layout;  ///< If it has groups, the rows past the last are left alone.
  /// If not 0, a row of `from` is a token, and goes to the Layout's row of each of its picks
  /// instead. Only for kernels with Fusions::sorted_input.
  int top_k = 0;
  /// The job before this one on the stream is a sort, which touches none of its memory.
  bool follows_sort = false;
  /// If present, receives the codes' values, in `from`'s type and contiguous; and `to` may lack
  /// data. It may be `from` itself.
  void* rounded = nullptr;
  bool whole_rows = false;   ///< All blocks of a row take the scale of the whole.
  bool interleaves = false;  ///< With that or static scales: as MatmulJob::input_interleaved.
  /// If present, [experts, 1]: each of the Layout's rows takes its group's for all its blocks, and
  /// saturates. The rows of no group are left alone.
  Matrix static_scales;
  Matrix pool_scales;       ///< Those of the groups whose source is the pool.
  int slots_per_input = 0;  ///< As in MatmulJob.

  /// The row of `from` that a row of `to` is made of.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t source_of(std::int64_t row) const {
    return slots_per_input > 0 ? layout.row_slot[row] / slots_per_input : row;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE Fp8Scale static_scale(const Group& group) const {
    const Matrix& scales = group.source == WeightSource::kPool ? pool_scales : static_scales;
    return Fp8Scale(static_cast<const float*>(scales.data)[scales.offset(group.weight_index, 0)]);
  }
};

/// Brings copies of master weights in Format::kFp8Block up to date. It reads all the weights, and
/// may leave a block of the copies alone if its values have the fingerprint that they had before.
struct RefreshJob {
  QuantizeJob copy;
  StoredStack transposed;  ///< If it has data, a second copy: of the matrices' transposes.
  /// One for each block, in an order of the backend's own. Zeros at first.
  std::uint64_t* fingerprints = nullptr;

  [[nodiscard]] bool transposes() const { return transposed.first.elements.data != nullptr; }
  [[nodiscard]] QuantizeJob second_copy() const {
    return {.from = copy.from.transposed(), .to = transposed};
  }
};

/// A block's fingerprint is the sum of these, over its words. Each is a bijection of its word, so a
/// change in just one always shows, and any other but for a chance of about 2^-64.
EVENMOE_HOST_DEVICE std::uint64_t fingerprint_term(std::uint64_t word, std::uint32_t place) {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15U;
  word += kGoldenRatio * (place + 1);
  for (int round = 0; round < 2; ++round) word = (word ^ (word >> 32)) * kGoldenRatio;
  return word ^ (word >> 32);
}

/// Multiplies in fp32, which is exact for MX, and then rounds.
struct DequantizeJob {
  StoredStack from;
  StoredStack to;  ///< Plain floats, of any strides.
};

/// Copies 4-bit weights from the standard layout to the fast one, padding included, or back.
struct RelayoutJob {
  StoredStack from;
  StoredStack to;
};

}  // namespace evenmoe::detail
