#include "adapt.hpp"

namespace evenmoe::python {

void bind_routing(nb::module_& /*module*/) {}

}  // namespace evenmoe::python
