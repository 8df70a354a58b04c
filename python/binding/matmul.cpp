#include "adapt.hpp"

namespace evenmoe::python {

void bind_matmul(nb::module_& /*module*/) {}

}  // namespace evenmoe::python
