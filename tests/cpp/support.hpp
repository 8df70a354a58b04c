#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <random>
#include <string_view>
#include <vector>

#include "cpu/elements.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::testing {

inline constexpr std::array kFloatTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

/// Succeeds if `call` throws an Error with this code, whose message holds every fragment.
template <class Call>
::testing::AssertionResult throws(ErrorCode code, std::initializer_list<std::string_view> fragments,
                                  Call call) {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() != code) {
      return ::testing::AssertionFailure()
             << "code " << static_cast<int>(error.code()) << " for: " << error.what();
    }
    for (const std::string_view fragment : fragments) {
      if (std::string_view(error.what()).find(fragment) == std::string_view::npos) {
        return ::testing::AssertionFailure() << "no '" << fragment << "' in: " << error.what();
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

/// Owns exactly `count` elements of a float type, all NaN at first.
class Floats {
 public:
  Floats(DType dtype, std::int64_t count)
      : bytes_(count * size_of(dtype), std::byte{0xFF}), dtype_(dtype) {}

  static Floats random(DType dtype, std::int64_t count, float bound, std::mt19937& engine) {
    Floats values(dtype, count);
    std::uniform_real_distribution<float> uniform(-bound, bound);
    for (std::int64_t index = 0; index < count; ++index) values.set(index, uniform(engine));
    return values;
  }

  void set(std::int64_t index, float value) {
    detail::cpu::with_float_type(dtype_, [&]<class T>(T) {
      const T element = detail::cpu::from_float<T>(value);
      std::memcpy(&bytes_.at(index * sizeof element), &element, sizeof element);
    });
  }

  [[nodiscard]] TensorView view(std::initializer_list<std::int64_t> shape) const {
    return {bytes_.data(), dtype_, shape};
  }
  [[nodiscard]] TensorView view(std::initializer_list<std::int64_t> shape,
                                std::initializer_list<std::int64_t> strides) const {
    return {bytes_.data(), dtype_, shape, strides};
  }
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
  DType dtype_;
};

inline double element(const TensorView& view, std::int64_t first, std::int64_t second,
                      std::int64_t third = 0) {
  const std::int64_t offset = (first * view.stride(0)) + (second * view.stride(1)) +
                              (view.rank() > 2 ? third * view.stride(2) : 0);
  return detail::cpu::float_at({.data = view.data(), .row_stride = 1, .dtype = view.dtype()},
                               offset);
}

}  // namespace evenmoe::testing
