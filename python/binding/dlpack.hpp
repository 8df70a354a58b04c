// PyTorch's tensors and allocator, through DLPack's table of C functions. It needs no header of
// PyTorch's, and takes a fraction of the time that capsules do.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstddef>
#include <memory>
#include <optional>

#include "evenmoe/tensor.hpp"

namespace evenmoe::python {

namespace nb = nanobind;

bool is_tensor(PyObject* object);

class Tensor : public nb::object {
 public:
  NB_OBJECT_DEFAULT(Tensor, nb::object, "torch.Tensor", is_tensor)

  /// A Tensor or a Parameter, and of no subclass that may change what its operations do.
  [[nodiscard]] bool is_plain() const;
  [[nodiscard]] bool requires_grad() const;
  /// Empty unless it has memory that holds its values. It borrows the tensor's shape and strides.
  [[nodiscard]] std::optional<nb::dlpack::dltensor> describe() const;
  /// A contiguous matrix of this type and device.
  [[nodiscard]] Tensor new_empty(std::int64_t rows, std::int64_t columns) const;
};

/// Imports torch, and finds its table.
void load_dlpack();

nb::dlpack::dtype dlpack_type(DType dtype);

/// As torch.empty() would, on the current stream.
std::shared_ptr<void> allocate(Device device, std::size_t bytes);

/// A capsule for torch.from_dlpack(). The tensor and its views keep `owner` alive.
nb::object to_dlpack(const TensorView& view, std::shared_ptr<const void> owner);

}  // namespace evenmoe::python
