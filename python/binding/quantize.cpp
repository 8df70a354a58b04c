#include "adapt.hpp"

namespace evenmoe::python {

void bind_quantize(nb::module_& /*module*/) {}

}  // namespace evenmoe::python
