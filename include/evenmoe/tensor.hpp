#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace evenmoe {

/// The most experts that any operation takes.
inline constexpr int kMaxExperts = 32767;

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt32,
  kInt64,
  kUInt8,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kInt8,
};

struct DTypeTraits {
  DType dtype;
  std::string_view name;     ///< PyTorch's.
  std::uint8_t dlpack_code;  ///< Its DLDataTypeCode.
};

/// In the order of DType.
inline constexpr auto kDTypes = std::to_array<DTypeTraits>({
    {DType::kFloat32, "float32", 2},
    {DType::kFloat16, "float16", 2},
    {DType::kBFloat16, "bfloat16", 4},
    {DType::kInt32, "int32", 0},
    {DType::kInt64, "int64", 0},
    {DType::kUInt8, "uint8", 1},
    {DType::kFloat8E4M3, "float8_e4m3fn", 10},
    {DType::kFloat8E5M2, "float8_e5m2", 12},
    {DType::kFloat8E4M3Fnuz, "float8_e4m3fnuz", 11},
    {DType::kInt8, "int8", 0},
});

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
    case DType::kUInt8:
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kFloat8E4M3Fnuz: return 1;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kInt64: return 8;
  }
  return 0;
}

std::string_view to_string(DType dtype);

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) {
    return {.type = DeviceType::kCuda, .index = index};
  }
  friend constexpr bool operator==(Device, Device) = default;
};

std::string to_string(Device device);

/// A strided view of memory that the caller owns. Strides count elements.
class TensorView {
 public:
  static constexpr int kMaxRank = 4;

  TensorView() = default;
  /// A contiguous, row-major view.
  TensorView(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
             Device device = {});
  TensorView(const void* data, DType dtype, std::span<const std::int64_t> shape,
             std::span<const std::int64_t> strides, Device device = {});

  /// Operations write only through the views that they document as outputs.
  template <class T = void>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_);
  }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] std::int64_t size(int axis) const { return shape_.at(axis); }
  [[nodiscard]] std::int64_t stride(int axis) const { return strides_.at(axis); }
  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] bool is_contiguous() const;
  /// The same memory with two axes exchanged.
  [[nodiscard]] TensorView transposed(int first, int second) const;

 private:
  void* data_ = nullptr;
  std::array<std::int64_t, kMaxRank> shape_{};
  std::array<std::int64_t, kMaxRank> strides_{};
  Device device_;
  DType dtype_ = DType::kFloat32;
  int rank_ = 0;
};

/// Where an operation runs.
struct Stream {
  void* handle = nullptr;  ///< CUDA: a cudaStream_t. The call returns once the work is queued.
  int threads = 0;         ///< CPU: threads to use, 0 for OpenMP's default. The call blocks.
};

/// Scratch memory on the operation's device. Its contents and alignment do not matter.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace evenmoe
