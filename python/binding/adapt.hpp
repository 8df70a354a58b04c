// Turns Python's arguments into the core's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "evenmoe/activation.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/operand.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::python {

namespace nb = nanobind;

using Capsule = const nb::capsule&;
using OptionalCapsule = const std::optional<nb::capsule>&;
using RawWorkspace = std::pair<std::uintptr_t, std::size_t>;  ///< Address and bytes.
using RawStream = std::pair<std::uintptr_t, int>;             ///< CUDA handle and CPU threads.

/// Elements, the format's name, scales, and the rows and columns if in the fast layout.
using RawOperand = std::tuple<nb::capsule, std::string_view, std::optional<nb::capsule>,
                              std::optional<std::pair<std::int64_t, std::int64_t>>>;

inline Workspace to_workspace(RawWorkspace raw) {
  return {.data = reinterpret_cast<void*>(raw.first), .bytes = raw.second};
}

inline Stream to_stream(RawStream raw) {
  return {.handle = reinterpret_cast<void*>(raw.first), .threads = raw.second};
}

/// A capsule for torch.from_dlpack(). The tensor and its views keep `owner` alive.
nb::capsule to_dlpack(const TensorView& view, std::shared_ptr<const void> owner);

/// Refuses, in the core's words, whatever the core's types cannot express. Views borrow: the
/// caller keeps the tensors alive for as long as it uses them.
class Adapter {
 public:
  explicit constexpr Adapter(std::string_view operation) : operation_(operation) {}

  [[nodiscard]] TensorView floats(std::string_view name, Capsule capsule) const {
    return view(name, capsule, "be float32, float16 or bfloat16");
  }
  [[nodiscard]] TensorView integers(std::string_view name, Capsule capsule) const {
    return view(name, capsule, "be int32 or int64");
  }
  [[nodiscard]] TensorView indices(std::string_view name, Capsule capsule) const {
    return view(name, capsule, "be int32");
  }
  /// Of any type that the core has, uint8 and fp8 included.
  [[nodiscard]] TensorView any(std::string_view name, Capsule capsule) const {
    return view(name, capsule, "be float32, float16, bfloat16, fp8, int32, int64 or uint8",
                /*bytes_too=*/true);
  }
  [[nodiscard]] std::optional<TensorView> optional_floats(std::string_view name,
                                                          OptionalCapsule capsule) const {
    return capsule ? std::optional(floats(name, *capsule)) : std::nullopt;
  }
  [[nodiscard]] std::optional<TensorView> optional_integers(std::string_view name,
                                                            OptionalCapsule capsule) const {
    return capsule ? std::optional(integers(name, *capsule)) : std::nullopt;
  }
  [[nodiscard]] std::optional<TensorView> optional_any(std::string_view name,
                                                       OptionalCapsule capsule) const {
    return capsule ? std::optional(any(name, *capsule)) : std::nullopt;
  }

  [[nodiscard]] Operand operand(std::string_view name, const RawOperand& raw) const;
  [[nodiscard]] Format format(std::string_view name, std::string_view value) const;
  [[nodiscard]] Device device(std::string_view type, int index) const;
  [[nodiscard]] Kernel kernel(std::string_view name) const;
  [[nodiscard]] Activation activation(std::string_view kind, bool gated, bool interleaved,
                                      double alpha, std::optional<double> limit,
                                      double up_offset) const;
  [[nodiscard]] int narrow(std::string_view name, std::int64_t value) const;
  /// The position of `value` among `choices`.
  [[nodiscard]] int choice(std::string_view name, std::string_view value,
                           std::initializer_list<std::string_view> choices) const;

 private:
  [[nodiscard]] TensorView view(std::string_view name, Capsule capsule,
                                std::string_view expected_type, bool bytes_too = false) const;
  [[noreturn]] void fail(std::string_view name, std::string_view expected, std::string_view got,
                         ErrorCode code = ErrorCode::kInvalidArgument) const;

  std::string_view operation_;
};

/// Releases the GIL for CPU work. A launch on a GPU is over too soon to be worth it.
class Unlocked {
 public:
  explicit Unlocked(const TensorView& leader) {
    if (leader.device().type == DeviceType::kCpu) release_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> release_;
};

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// For what meets other ranks when it is made, and frees a GPU's memory when it goes. Freeing waits
/// for the GPU, whose kernels may wait for a thread that needs the GIL: a peer, or a time-out's.
template <class T, class... Arguments>
std::shared_ptr<T> make_without_gil(Arguments&&... arguments) {
  const nb::gil_scoped_release unlocked;
  return {new T(std::forward<Arguments>(arguments)...), [](const T* object) {
            std::optional<nb::gil_scoped_release> release;
            if (nb::is_alive() && NB_CALL(gil_check)()) release.emplace();
            delete object;
          }};
}

void bind_align(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_comm(nb::module_& module);
void bind_ep(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_matmul(nb::module_& module);
void bind_planner(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_route(nb::module_& module);
void bind_routing(nb::module_& module);
void bind_shuffle(nb::module_& module);

}  // namespace evenmoe::python
