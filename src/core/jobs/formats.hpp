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
  void* scratch = nullptr;                           ///< With one scale a matrix: four bytes each.
  // Only for Format::kFp8Row, and one matrix.
  Layout layout;  ///< If it has groups, the rows past the last are left alone.
  /// If not 0, a row of `from` is a token, and goes to the Layout's row of each of its picks
  /// instead. Only for kernels with Fusions::sorted_input.
  int top_k = 0;
  /// The job before this one on the stream is a sort, which touches none of its memory.
  bool follows_sort = false;
};

/// Multiplies in fp32, which is exact for MX, and then rounds.
struct DequantizeJob {
  StoredStack from;
  StoredStack to;  ///< Plain floats, of any strides.
};

/// Copies MXFP4 from the standard layout to the fast one, padding included, or back.
struct RelayoutJob {
  StoredStack from;
  StoredStack to;
};

}  // namespace evenmoe::detail
