#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "core/backend.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

enum class Elements : std::uint8_t { kFloat, kInteger };

/// One axis of an expected shape: its name, and its size unless any will do.
struct Axis {
  std::string_view name;
  std::int64_t size = -1;
};

/// Checks one operation's arguments. Errors read "op: expected argument to ..., got ...".
class Checker {
 public:
  /// All tensors must be on the device of `leader`, the operation's first argument.
  Checker(std::string_view operation, std::string_view leader, Device device)
      : operation_(operation), leader_(leader), device_(device) {}

  [[noreturn]] void fail(std::string_view argument, std::string_view expected, std::string_view got,
                         ErrorCode code = ErrorCode::kInvalidArgument) const;

  void tensor(std::string_view name, const TensorView& view, Elements elements,
              std::initializer_list<Axis> axes) const;
  void tensor(std::string_view name, const TensorView& view, DType dtype,
              std::initializer_list<Axis> axes) const;
  /// The device and alignment alone, for a tensor of any type and shape.
  void placed(std::string_view name, const TensorView& view) const;
  void contiguous(std::string_view name, const TensorView& view) const;
  /// For the gradient of a stack of matrices.
  void contiguous_or_transposed(std::string_view name, const TensorView& view) const;
  /// For an output matrix: unit column stride, and rows that do not overlap.
  void contiguous_rows(std::string_view name, const TensorView& view) const;
  void range(std::string_view name, std::int64_t value, std::int64_t low, std::int64_t high) const;
  void finite(std::string_view name, float value) const;
  void workspace(Workspace workspace, std::size_t needed) const;
  /// The workspace, which is about to be overwritten, must lie outside this tensor's extent.
  void apart(Workspace workspace, std::string_view name, const TensorView& view) const;
  /// An output without gaps must hold no part of an input.
  void distinct(std::string_view name, const TensorView& output, std::string_view input_name,
                const TensorView& input) const;

  [[nodiscard]] const Backend& backend() const;

 private:
  void shaped(std::string_view name, const TensorView& view,
              std::initializer_list<Axis> axes) const;

  std::string_view operation_;
  std::string_view leader_;
  Device device_;
};

void check_activation(const Checker& check, const Activation& activation);

const Backend& backend_for(Device device);

/// "[4, 128]"
std::string shape_text(const TensorView& view);
/// "strides [128, 1]"
std::string strides_text(const TensorView& view);

/// Whether the memory meets the span from the tensor's lowest address to its highest.
bool overlaps(Workspace memory, const TensorView& view);

}  // namespace evenmoe::detail
