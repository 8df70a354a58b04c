#include "adapt.hpp"

namespace evenmoe::python {

void bind_planner(nb::module_& /*module*/) {}

}  // namespace evenmoe::python
