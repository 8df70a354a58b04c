// Plain views that kernels take by value.
#pragma once

#include <cstdint>
#include <optional>

#include "core/portability.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// A strided matrix whose element type is known at run time. Null data means absent.
struct Matrix {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t offset(std::int64_t row,
                                                        std::int64_t column) const {
    return (row * row_stride) + (column * column_stride);
  }

  /// For int32 and int64 matrices.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t integer_at(std::int64_t at) const {
    return dtype == DType::kInt64 ? static_cast<const std::int64_t*>(data)[at]
                                  : static_cast<const std::int32_t*>(data)[at];
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t integer(std::int64_t row) const {
    return integer_at(offset(row, 0));
  }
};

/// A view of rank 2, or of rank 1 as one column.
inline Matrix as_matrix(const TensorView& view) {
  return {.data = view.data(),
          .row_stride = view.stride(0),
          .column_stride = view.rank() > 1 ? view.stride(1) : 1,
          .dtype = view.dtype()};
}

inline Matrix as_matrix(const std::optional<TensorView>& view) {
  return view ? as_matrix(*view) : Matrix{};
}

}  // namespace evenmoe::detail
