// Turns Python's arguments into the core's. A struct comes as a tuple, and an enum as its name.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "dlpack.hpp"
#include "evenmoe/activation.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/operand.hpp"
#include "evenmoe/route.hpp"

namespace evenmoe::python {

using Int = std::int64_t;  ///< Wide, so that narrow() can name the argument that does not fit.
using Name = std::string_view;
using OptionalTensor = std::optional<Tensor>;

using RawActivation = std::tuple<Name, bool, bool, double, std::optional<double>, double, double,
                                 std::optional<double>>;
/// The rows, the columns, the scales' place among their format's types, and whether it has zeros.
using RawFast = std::array<Int, 4>;
/// Elements, scales, zeros or global scales, the format, and what is in the fast layout if it is.
using RawOperand = std::tuple<Tensor, OptionalTensor, OptionalTensor, Name, std::optional<RawFast>>;
using RawRoute = std::tuple<Tensor, OptionalTensor, Tensor, Tensor>;
using RawRouteOptions = std::tuple<Name, bool, Int, Int, double, Name>;

/// Those of one call. It refuses, in the core's words, whatever the core's types cannot express.
/// Views borrow: the caller keeps the tensors alive for as long as it uses them.
class Arguments {
 public:
  /// A call that goes round the dispatcher declines other tensors, and leaves them to the op.
  enum class Takes : std::uint8_t { kAll, kPlain, kPlainWithoutGradient };

  explicit Arguments(Name operation, Takes takes = Takes::kAll)
      : operation_(operation), takes_(takes) {}

  // Each of these takes a tensor, an optional one or a list, and gives the same of views.
  auto floats(Name name, const auto& tensor) { return view(name, tensor, kFloats); }
  auto integers(Name name, const auto& tensor) { return view(name, tensor, kIntegers); }
  auto any(Name name, const auto& tensor) { return view(name, tensor, kAny); }
  Operand operand(Name name, const RawOperand& raw);
  [[nodiscard]] Operand::Fast fast(Name name, Format format, const RawFast& raw) const;

  /// Once a tensor has been declined, all views are empty.
  [[nodiscard]] bool declined() const { return declined_; }

  /// The caller's, or else one from PyTorch's allocator that lasts as long as this object. So a
  /// captured graph owns its workspace, and streams share none.
  Workspace workspace(const TensorView& beside, std::size_t bytes,
                      const OptionalTensor& given = {});

  [[nodiscard]] Format format(Name name, Name value) const;
  [[nodiscard]] Kernel kernel(Name value) const;
  [[nodiscard]] Activation activation(const RawActivation& raw) const;
  RouteTensors route_tensors(const RawRoute& raw);
  [[nodiscard]] RouteOptions route_options(const RawRouteOptions& raw) const;
  [[nodiscard]] int narrow(Name name, Int value) const;
  [[nodiscard]] std::optional<int> narrow(Name name, std::optional<Int> value) const {
    return value ? std::optional(narrow(name, *value)) : std::nullopt;
  }
  [[nodiscard]] std::vector<int> narrow(Name name, const std::vector<Int>& values) const;
  /// `names` are in the enum's order.
  template <class Enum>
  [[nodiscard]] Enum choice(Name name, Name value, std::initializer_list<Name> names) const {
    return static_cast<Enum>(position(name, value, names));
  }

 private:
  struct Types {
    Name expected;
    bool bytes_too = false;
  };
  static constexpr Types kFloats{"be float32, float16 or bfloat16", false};
  static constexpr Types kIntegers{"be int32 or int64", false};
  static constexpr Types kAny{"be float32, float16, bfloat16, fp8, int32, int64 or uint8", true};

  TensorView view(Name name, const Tensor& tensor, Types types);
  std::optional<TensorView> view(Name name, const OptionalTensor& tensor, Types types) {
    return tensor ? std::optional(view(name, *tensor, types)) : std::nullopt;
  }
  std::vector<TensorView> view(Name name, const std::vector<Tensor>& tensors, Types types);
  [[nodiscard]] int position(Name name, Name value, std::initializer_list<Name> names) const;
  [[noreturn]] void fail(Name name, Name expected, Name got,
                         ErrorCode code = ErrorCode::kInvalidArgument) const;

  Name operation_;
  Takes takes_;
  bool declined_ = false;
  std::shared_ptr<void> scratch_;
};

/// Of a contiguous tensor.
Workspace workspace_of(const Tensor& tensor);

/// Releases the GIL for CPU work. A launch on a GPU is over too soon to be worth it, unless it
/// waits for ranks that may be threads of this process.
class Unlocked {
 public:
  explicit Unlocked(const TensorView& leader, bool across_ranks = false) {
    if (across_ranks || leader.device().type == DeviceType::kCpu) release_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> release_;
};

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// For what meets other ranks when it is made, and frees a GPU's memory when it goes. Freeing waits
/// for the GPU, whose kernels may wait for a thread that needs the GIL: a peer, or a time-out's.
template <class T, class... Values>
std::shared_ptr<T> make_without_gil(Values&&... values) {
  const nb::gil_scoped_release unlocked;
  return {new T(std::forward<Values>(values)...), [](const T* object) {
            std::optional<nb::gil_scoped_release> release;
            if (nb::is_alive() && NB_CALL(gil_check)()) release.emplace();
            delete object;
          }};
}

void bind_collectives(nb::module_& module);
void bind_ep(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_matmul(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_route(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_status_board(nb::module_& module);
void bind_symmetric(nb::module_& module);
void bind_team(nb::module_& module);

}  // namespace evenmoe::python

namespace nanobind::detail {

/// A CUDA stream's handle, and a number of CPU threads.
template <>
struct type_caster<evenmoe::Stream> {
  NB_TYPE_CASTER(evenmoe::Stream, const_name("tuple[int, int]"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    std::pair<std::uintptr_t, int> raw;
    if (!try_cast(source, raw)) return false;
    value = {.handle = reinterpret_cast<void*>(raw.first), .threads = raw.second};
    return true;
  }
};

/// The CPU, or a GPU with its index.
template <>
struct type_caster<evenmoe::Device> {
  NB_TYPE_CASTER(evenmoe::Device, const_name("torch.device"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    std::string type;
    std::optional<int> index;
    if (!try_cast(getattr(source, "type", none()), type)) return false;
    if (!try_cast(getattr(source, "index", none()), index)) return false;
    value = type == "cuda" ? evenmoe::Device::cuda(index.value_or(0)) : evenmoe::Device::cpu();
    return type == "cuda" || type == "cpu";
  }
};

}  // namespace nanobind::detail
