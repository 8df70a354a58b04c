#include "evenmoe/tensor.hpp"

#include <algorithm>
#include <utility>

#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe {
namespace {

void check_shape(std::span<const std::int64_t> shape) {
  if (shape.size() > TensorView::kMaxRank) {
    throw Error(ErrorCode::kInvalidArgument,
                detail::concat("TensorView: expected shape to have at most ", TensorView::kMaxRank,
                               " axes, got ", shape.size()));
  }
  for (const std::int64_t size : shape) {
    if (size < 0) {
      throw Error(
          ErrorCode::kInvalidArgument,
          detail::concat("TensorView: expected shape to hold no negative size, got ", size));
    }
  }
}

static_assert(std::ranges::all_of(kDTypes, [](const DTypeTraits& row) {
  return &row == &kDTypes.at(static_cast<std::size_t>(row.dtype));
}));

}  // namespace

std::string_view to_string(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return index < kDTypes.size() ? kDTypes.at(index).name : "an unknown type";
}

std::string to_string(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : detail::concat("cuda:", device.index);
}

// One view type serves inputs and outputs, as in DLPack; hence the const_casts.
TensorView::TensorView(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                       Device device)
    : data_(const_cast<void*>(data)),
      device_(device),
      dtype_(dtype),
      rank_(static_cast<int>(shape.size())) {
  check_shape({shape.begin(), shape.size()});
  std::ranges::copy(shape, shape_.begin());
  std::int64_t stride = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    strides_.at(axis) = stride;
    stride *= std::max<std::int64_t>(size(axis), 1);
  }
}

TensorView::TensorView(const void* data, DType dtype, std::span<const std::int64_t> shape,
                       std::span<const std::int64_t> strides, Device device)
    : data_(const_cast<void*>(data)),
      device_(device),
      dtype_(dtype),
      rank_(static_cast<int>(shape.size())) {
  check_shape(shape);
  if (strides.size() != shape.size()) {
    throw Error(ErrorCode::kInvalidArgument,
                detail::concat("TensorView: expected strides to have ", shape.size(),
                               " entries like shape, got ", strides.size()));
  }
  std::ranges::copy(shape, shape_.begin());
  std::ranges::copy(strides, strides_.begin());
}

std::int64_t TensorView::numel() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < rank_; ++axis) count *= size(axis);
  return count;
}

bool TensorView::is_contiguous() const {
  if (numel() == 0) return true;
  std::int64_t expected = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    if (size(axis) != 1 && stride(axis) != expected) return false;
    expected *= size(axis);
  }
  return true;
}

TensorView TensorView::transposed(int first, int second) const {
  if (std::min(first, second) < 0 || std::max(first, second) >= rank_) {
    throw Error(ErrorCode::kInvalidArgument,
                detail::concat("TensorView::transposed: expected axes in [0, ", rank_, "), got ",
                               first, " and ", second));
  }
  TensorView view = *this;
  std::swap(view.shape_.at(first), view.shape_.at(second));
  std::swap(view.strides_.at(first), view.strides_.at(second));
  return view;
}

}  // namespace evenmoe
