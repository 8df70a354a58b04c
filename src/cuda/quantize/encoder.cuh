// The device's side of an OutputEncoder: scales, rounds and stores values, and reports on them.
#pragma once

#include <cstdint>

#include "core/formats/encoder.hpp"
#include "core/math.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/grid.cuh"

namespace evenmoe::detail::gpu {

/// An element of any float type, fp8 included, which saturates.
__device__ __forceinline__ void store_element(void* array, DType dtype, std::int64_t at,
                                              float value) {
  if (is_fp8(dtype)) {
    static_cast<std::uint8_t*>(array)[at] = encode_fp8(value, dtype);
  } else {
    store_float(array, dtype, at, value);
  }
}

/// Contiguous rows of any float type.
struct OutputRows {
  void* data;
  DType dtype;
  int width;
};

/// One a thread, made after ptx::wait_for_predecessor(). All lanes of a warp make every call.
class Encoder {
 public:
  __device__ Encoder(const OutputEncoder& encoder, const OutputRows& out)
      : encoder_(encoder),
        out_(out),
        inverse_(encoder.expected_scale == nullptr ? 1.0F : 1.0F / *encoder.expected_scale) {}

  /// Stores the values from `column` on, unless the row is not `live`; those past the width are
  /// dropped. For an MX output, each aligned group of 32 / kCount lanes holds one block, in order.
  template <int kCount>
  __device__ __forceinline__ void store(std::int64_t row, int column, const float (&values)[kCount],
                                        bool live) {
    static_assert(kMxBlock % kCount == 0);
    const int count = live ? out_.width - column : 0;
    float scaled[kCount];
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      scaled[index] = index < count ? record_and_scale(values[index]) : 0.0F;
    }
    if (encoder_.mx_scales != nullptr) {
      const std::uint8_t scale = block_scale(scaled);
#pragma unroll
      for (float& value : scaled) value *= mx_multiplier(scale);
      if (count > 0 && column % kMxBlock == 0) {
        encoder_.mx_scales[(row * ceil_div(out_.width, kMxBlock)) + (column / kMxBlock)] = scale;
      }
    }
    const std::int64_t at = (row * out_.width) + column;
    if constexpr (kCount > 1) {
      if (count >= kCount && store_vector(at, scaled)) return;
    }
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (index < count) store_element(out_.data, out_.dtype, at + index, scaled[index]);
    }
  }

  __device__ __forceinline__ void store(std::int64_t row, int column, float value, bool live) {
    const float values[] = {value};
    store(row, column, values, live);
  }

  /// Once, after the last store: up to two atomics a warp.
  __device__ void report() const {
    if (encoder_.actual_scale != nullptr) {
      const int largest = __reduce_max_sync(ptx::kAllLanes, largest_);
      if (ptx::lane_index() == 0 && largest >= 0) {
        atomicMax(reinterpret_cast<int*>(encoder_.actual_scale),
                  __float_as_int(actual_scale_of(__int_as_float(largest), out_.dtype)));
      }
    }
    if (encoder_.checksum != nullptr) {
      const std::uint32_t checksum = __reduce_xor_sync(ptx::kAllLanes, checksum_);
      if (ptx::lane_index() == 0) atomicXor(encoder_.checksum, checksum);
    }
  }

 private:
  /// These order as the magnitudes do, with NaN on top.
  static __device__ int magnitude_bits(float value) {
    return static_cast<int>(bits_of(value) & ~kSignBit);
  }

  __device__ __forceinline__ float record_and_scale(float value) {
    largest_ = max(largest_, magnitude_bits(value));
    checksum_ ^= bits_of(value);
    value *= inverse_;
    if (!encoder_.saturate) return value;
    const float limit = largest_output(out_.dtype);
    return max_or_nan(min_or_nan(value, limit), -limit);
  }

  template <int kCount>
  [[nodiscard]] __device__ std::uint8_t block_scale(const float (&values)[kCount]) const {
    int largest = 0;
#pragma unroll
    for (const float value : values) largest = max(largest, magnitude_bits(value));
#pragma unroll
    for (int distance = kMxBlock / kCount / 2; distance > 0; distance /= 2) {
      largest = max(largest, __shfl_xor_sync(ptx::kAllLanes, largest, distance));
    }
    return encode_mx_scale(__int_as_float(largest), largest_output(out_.dtype), true);
  }

  /// False, having stored nothing, if the address is not aligned to all the values.
  template <int kCount>
  [[nodiscard]] __device__ __forceinline__ bool store_vector(std::int64_t at,
                                                             const float (&values)[kCount]) const {
    const auto as = [&](auto convert) {
      using T = decltype(convert(0.0F));
      T* const to = static_cast<T*>(out_.data) + at;
      if (!is_aligned(to, sizeof(Vector<T, kCount>))) return false;
      Vector<T, kCount> vector{};
#pragma unroll
      for (int index = 0; index < kCount; ++index) vector.at[index] = convert(values[index]);
      *reinterpret_cast<Vector<T, kCount>*>(to) = vector;
      return true;
    };
    switch (out_.dtype) {
      case DType::kFloat32: return as([](float value) { return value; });
      case DType::kFloat16: return as([](float value) { return __float2half(value); });
      case DType::kBFloat16: return as([](float value) { return __float2bfloat16(value); });
      default: return as([&](float value) { return encode_fp8(value, out_.dtype); });
    }
  }

  const OutputEncoder& encoder_;
  OutputRows out_;
  float inverse_;
  int largest_ = -1;  ///< magnitude_bits() of the largest value, if there was one.
  std::uint32_t checksum_ = 0;
};

}  // namespace evenmoe::detail::gpu
