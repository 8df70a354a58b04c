// Reads PyTorch's tensors and uses its allocator through DLPack's table of C functions, which takes
// a fraction of the time that capsules and calls from Python do.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "adapt.hpp"

namespace evenmoe::python {

class Dlpack {
 public:
  /// Without a table of a version that it knows, it describes and allocates nothing.
  Dlpack(nb::handle table, nb::tuple plain_types, nb::object to_capsule);

  /// False unless the tensor is of a plain type and its memory holds its values.
  [[nodiscard]] bool describe(nb::handle tensor, nb::dlpack::dltensor& description) const;

  /// The slow way, for any tensor that has memory. It may hold a copy, which it keeps alive.
  [[nodiscard]] nb::capsule capsule(nb::handle tensor) const;

  /// False for all but plain tensors.
  [[nodiscard]] bool requires_grad(nb::handle tensor) const;

  /// A contiguous matrix of the tensor's type and device.
  [[nodiscard]] nb::object new_empty(nb::handle like, std::int64_t rows,
                                     std::int64_t columns) const;

  /// As torch.empty() would, on the current stream. Null if that fails.
  [[nodiscard]] std::shared_ptr<void> allocate(Device device, std::size_t bytes) const;

 private:
  struct Table;

  [[nodiscard]] bool is_plain(nb::handle tensor) const;

  const Table* table_ = nullptr;
  nb::tuple plain_types_;
  nb::object to_capsule_;
  nb::object is_neg_ = nb::steal(PyUnicode_InternFromString("is_neg"));
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object new_empty_ = nb::steal(PyUnicode_InternFromString("new_empty"));
};

/// Takes views of one call's tensors, which the caller keeps alive.
class Viewer {
 public:
  enum class Takes : std::uint8_t {
    kAll,
    /// For a call that goes round the dispatcher. Any other tensor is left to the op, which runs it
    /// or says what is wrong.
    kPlain,
    kPlainWithoutGradient,
  };

  Viewer(const Dlpack& dlpack, Adapter adapt, Takes takes = Takes::kAll)
      : dlpack_(dlpack), adapt_(adapt), takes_(takes) {}

  // As Adapter's. Once a tensor has been declined, all views are empty.
  TensorView floats(std::string_view name, nb::handle tensor) {
    return borrow(tensor) ? adapt_.floats(name, capsule_) : TensorView();
  }
  TensorView integers(std::string_view name, nb::handle tensor) {
    return borrow(tensor) ? adapt_.integers(name, capsule_) : TensorView();
  }
  TensorView any(std::string_view name, nb::handle tensor) {
    return borrow(tensor) ? adapt_.any(name, capsule_) : TensorView();
  }
  std::optional<TensorView> optional_floats(std::string_view name, nb::handle tensor) {
    return tensor.is_none() ? std::nullopt : std::optional(floats(name, tensor));
  }

  [[nodiscard]] bool declined() const { return declined_; }

 private:
  /// Leaves the tensor's description in the capsule, unless it is declined.
  bool borrow(nb::handle tensor);

  const Dlpack& dlpack_;
  Adapter adapt_;
  Takes takes_;
  bool declined_ = false;
  nb::dlpack::dltensor description_;
  nb::capsule described_{&description_, "dltensor"};
  nb::capsule capsule_;
  std::vector<nb::capsule> exported_;
};

void bind_dlpack(nb::module_& module);

}  // namespace evenmoe::python
