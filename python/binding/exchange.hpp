// Reads PyTorch's tensors and uses its allocator through DLPack's C exchange table, which takes a
// fraction of the time that capsules and calls from Python do.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "adapt.hpp"

namespace evenmoe::python {

/// What it declines is left to the op, which runs it or says what is wrong.
class Exchange {
 public:
  /// Without a table of a version that it knows, it declines everything.
  Exchange(nb::handle table, nb::tuple plain_types);

  /// False unless the tensor is of a plain type and its memory holds its values.
  [[nodiscard]] bool describe(nb::handle tensor, nb::dlpack::dltensor& description) const;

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
  nb::object is_neg_ = nb::steal(PyUnicode_InternFromString("is_neg"));
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object new_empty_ = nb::steal(PyUnicode_InternFromString("new_empty"));
};

/// One call's tensors, as capsules for an Adapter. They must not outlive it.
template <std::size_t kCount>
class Borrowed {
 public:
  /// Any of them may be None.
  [[nodiscard]] bool take(const Exchange& exchange, const std::array<nb::handle, kCount>& tensors) {
    for (std::size_t index = 0; index < kCount; ++index) {
      if (tensors.at(index).is_none()) continue;
      if (!exchange.describe(tensors.at(index), descriptions_.at(index))) return false;
      capsules_.at(index).emplace(&descriptions_.at(index), "dltensor");
    }
    return true;
  }

  [[nodiscard]] const auto& capsules() const { return capsules_; }

 private:
  std::array<nb::dlpack::dltensor, kCount> descriptions_;
  std::array<std::optional<nb::capsule>, kCount> capsules_;
};

/// For an argument that the caller has checked not to be None.
inline Capsule required(OptionalCapsule capsule) {
  if (!capsule) throw nb::type_error("expected a tensor, got None");
  return *capsule;
}

void bind_exchange(nb::module_& module);

}  // namespace evenmoe::python
