#include "evenmoe/tensor.hpp"

#include "support.hpp"

namespace evenmoe::testing {
namespace {

using Sizes = std::vector<std::int64_t>;

TensorView strided(const Sizes& shape, const Sizes& strides) {
  return {nullptr, DType::kFloat32, shape, strides};
}

Sizes strides_of(const TensorView& view) {
  Sizes strides(view.rank());
  for (int axis = 0; axis < view.rank(); ++axis) strides[axis] = view.stride(axis);
  return strides;
}

static_assert(size_of(DType::kBFloat16) == 2 && size_of(DType::kFloat16) == 2);
static_assert(size_of(DType::kFloat32) == 4 && size_of(DType::kInt32) == 4 &&
              size_of(DType::kInt64) == 8);
static_assert(Device{} == Device::cpu() && Device::cuda(0) != Device::cuda(1));

TEST(TensorView, IsRowMajorByDefault) {
  const int value = 0;
  const TensorView view(&value, DType::kInt32, {2, 3, 4}, Device::cuda(1));
  EXPECT_EQ(view.data<int>(), &value);
  EXPECT_EQ(to_string(view.dtype()), "int32");
  EXPECT_EQ(to_string(view.device()), "cuda:1");
  EXPECT_EQ(strides_of(view), (Sizes{12, 4, 1}));
  EXPECT_EQ(view.numel(), 24);
  EXPECT_TRUE(view.is_contiguous());
}

TEST(TensorView, CountsPast32Bits) {
  const TensorView view(nullptr, DType::kBFloat16, {256, 1 << 16, 1 << 16});
  EXPECT_EQ(view.stride(0), std::int64_t{1} << 32);
  EXPECT_EQ(view.numel(), std::int64_t{1} << 40);
}

TEST(TensorView, TransposesInPlace) {
  const TensorView view = TensorView(nullptr, DType::kFloat16, {2, 3, 4}).transposed(1, 2);
  EXPECT_EQ((Sizes{view.size(0), view.size(1), view.size(2)}), (Sizes{2, 4, 3}));
  EXPECT_EQ(strides_of(view), (Sizes{12, 1, 4}));
  EXPECT_FALSE(view.is_contiguous());
  EXPECT_TRUE(view.transposed(2, 1).is_contiguous());
}

TEST(TensorView, ContiguityIgnoresStridesThatAreNeverUsed) {
  EXPECT_TRUE(strided({1, 4}, {99, 1}).is_contiguous());
  EXPECT_TRUE(strided({0, 4}, {3, 7}).is_contiguous());
  EXPECT_FALSE(strided({2, 4}, {5, 1}).is_contiguous());
  EXPECT_FALSE(strided({2, 4}, {0, 1}).is_contiguous());
}

TEST(TensorView, RefusesWhatItCannotDescribe) {
  constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;
  EXPECT_TRUE(throws(kInvalid, {"at most 4 axes, got 5"},
                     [] { return TensorView(nullptr, DType::kFloat32, {1, 1, 1, 1, 1}); }));
  EXPECT_TRUE(throws(kInvalid, {"negative", "got -2"}, [] { return strided({-2}, {1}); }));
  EXPECT_TRUE(
      throws(kInvalid, {"strides", "2 entries", "got 1"}, [] { return strided({2, 2}, {1}); }));
  EXPECT_TRUE(throws(kInvalid, {"transposed", "got 0 and 1"},
                     [] { return strided({2}, {1}).transposed(0, 1); }));
}

}  // namespace
}  // namespace evenmoe::testing
