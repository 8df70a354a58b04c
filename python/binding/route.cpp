#include "evenmoe/route.hpp"

#include <nanobind/stl/array.h>

#include <array>
#include <functional>
#include <tuple>

#include "adapt.hpp"
#include "dlpack.hpp"
#include "evenmoe/backward.hpp"

namespace evenmoe::python {
namespace {

RouteOptions options_from(const Adapter& adapt, std::string_view scoring, bool renormalize,
                          std::int64_t groups, std::int64_t top_groups, double scale,
                          std::string_view group_score) {
  return {.scoring = static_cast<Scoring>(adapt.choice("scoring", scoring, {"softmax", "sigmoid"})),
          .renormalize = renormalize,
          .groups = adapt.narrow("groups", groups),
          .top_groups = adapt.narrow("top_groups", top_groups),
          .scale = static_cast<float>(scale),
          .group_score =
              static_cast<GroupScore>(adapt.choice("group_score", group_score, {"top2", "max"}))};
}

void run_route(const RouteTensors& tensors, const RouteOptions& options, RawStream stream) {
  const Unlocked unlocked(tensors.logits);
  route(tensors, options, to_stream(stream));
}

/// False, with nothing done, if the arguments are declined.
bool try_route(const Dlpack& dlpack, const std::array<nb::handle, 4>& arguments,
               nb::handle settings, RawStream stream) {
  const Adapter adapt("route");
  Viewer view(dlpack, adapt, Viewer::Takes::kPlain);
  const auto& [logits, bias, weights, ids] = arguments;
  const RouteTensors tensors{.logits = view.floats("logits", logits),
                             .bias = view.optional_floats("bias", bias),
                             .weights = view.floats("weights", weights),
                             .ids = view.integers("ids", ids)};
  std::tuple<std::string_view, bool, std::int64_t, std::int64_t, double, std::string_view> values;
  if (view.declined() || !nb::try_cast(settings, values)) return false;
  run_route(tensors, std::apply(std::bind_front(options_from, adapt), values), stream);
  return true;
}

}  // namespace

void bind_route(nb::module_& module) {
  module.def("route", [](Capsule logits, OptionalCapsule bias, Capsule weights, Capsule ids,
                         std::string_view scoring, bool renormalize, std::int64_t groups,
                         std::int64_t top_groups, double scale, std::string_view group_score,
                         RawStream stream) {
    const Adapter adapt("route");
    const RouteTensors tensors{.logits = adapt.floats("logits", logits),
                               .bias = adapt.optional_floats("bias", bias),
                               .weights = adapt.floats("weights", weights),
                               .ids = adapt.indices("ids", ids)};
    run_route(tensors,
              options_from(adapt, scoring, renormalize, groups, top_groups, scale, group_score),
              stream);
  });
  module.def("try_route", &try_route);
  module.def("route_backward", [](Capsule logits, Capsule ids, Capsule grad_weights,
                                  Capsule grad_logits, std::string_view scoring, bool renormalize,
                                  std::int64_t groups, std::int64_t top_groups, double scale,
                                  std::string_view group_score, RawStream stream) {
    const Adapter adapt("route_backward");
    const TensorView logits_view = adapt.floats("logits", logits);
    const TensorView ids_view = adapt.integers("ids", ids);
    const RouteGradients gradients{.weights = adapt.floats("the gradient of weights", grad_weights),
                                   .logits = adapt.floats("the gradient of logits", grad_logits)};
    const RouteOptions options =
        options_from(adapt, scoring, renormalize, groups, top_groups, scale, group_score);
    const Unlocked unlocked(logits_view);
    route_backward(logits_view, ids_view, gradients, options, to_stream(stream));
  });
}

}  // namespace evenmoe::python
