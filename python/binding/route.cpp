#include "evenmoe/route.hpp"

#include "adapt.hpp"

namespace evenmoe::python {

void bind_route(nb::module_& module) {
  module.def("route", [](Capsule logits, OptionalCapsule bias, Capsule weights, Capsule ids,
                         std::string_view scoring, bool renormalize, std::int64_t groups,
                         std::int64_t top_groups, double scale, RawStream stream) {
    const Adapter adapt("route");
    const RouteTensors tensors{.logits = adapt.floats("logits", logits),
                               .bias = adapt.optional_floats("bias", bias),
                               .weights = adapt.floats("weights", weights),
                               .ids = adapt.indices("ids", ids)};
    const RouteOptions options{
        .scoring = static_cast<Scoring>(adapt.choice("scoring", scoring, {"softmax", "sigmoid"})),
        .renormalize = renormalize,
        .groups = adapt.narrow("groups", groups),
        .top_groups = adapt.narrow("top_groups", top_groups),
        .scale = static_cast<float>(scale)};
    const Unlocked unlocked(tensors.logits);
    route(tensors, options, to_stream(stream));
  });
}

}  // namespace evenmoe::python
