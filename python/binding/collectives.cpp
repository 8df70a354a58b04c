#include "adapt.hpp"

namespace evenmoe::python {

void bind_collectives(nb::module_& /*module*/) {}

}  // namespace evenmoe::python
