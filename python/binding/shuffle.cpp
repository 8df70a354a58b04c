#include "adapt.hpp"

namespace evenmoe::python {

void bind_shuffle(nb::module_& /*module*/) {}

}  // namespace evenmoe::python
