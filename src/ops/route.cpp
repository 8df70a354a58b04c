#include "evenmoe/route.hpp"

#include "core/jobs.hpp"
#include "core/message.hpp"
#include "ops/check.hpp"

namespace evenmoe {

void route(const RouteTensors& tensors, const RouteOptions& options, Stream stream) {
  using detail::concat;
  using detail::Elements;
  const detail::Checker check("route", "logits", tensors.logits.device());
  check.tensor("logits", tensors.logits, Elements::kFloat, {{"T"}, {"E"}});
  const std::int64_t tokens = tensors.logits.size(0);
  const std::int64_t experts = tensors.logits.size(1);
  check.range("the number of tokens in logits", tokens, 0, detail::kMaxRows);
  check.range("the number of experts in logits", experts, 1, kMaxExperts);
  if (tensors.bias) check.tensor("bias", *tensors.bias, Elements::kFloat, {{"E", experts}});

  check.range("scoring", static_cast<int>(options.scoring), 0, static_cast<int>(Scoring::kSigmoid));
  check.range("groups", options.groups, 1, kMaxRouteGroups);
  if (experts % options.groups != 0) {
    check.fail("groups", concat("divide the ", experts, " experts"), concat(options.groups));
  }
  check.range("top_groups", options.top_groups, 1, options.groups);
  check.finite("scale", options.scale);

  check.tensor("ids", tensors.ids, DType::kInt32, {{"T", tokens}, {"K"}});
  const std::int64_t top_k = tensors.ids.size(1);
  check.range("top_k", top_k, 1, experts / options.groups * options.top_groups);
  check.tensor("weights", tensors.weights, DType::kFloat32, {{"T", tokens}, {"K", top_k}});
  check.contiguous("ids", tensors.ids);
  check.contiguous("weights", tensors.weights);

  const detail::Backend& backend = check.backend();
  if (tokens == 0) return;
  backend.route({.logits = detail::as_matrix(tensors.logits),
                 .bias = detail::as_matrix(tensors.bias),
                 .weights = tensors.weights.data<float>(),
                 .ids = tensors.ids.data<std::int32_t>(),
                 .tokens = tokens,
                 .experts = static_cast<int>(experts),
                 .top_k = static_cast<int>(top_k),
                 .options = options},
                stream);
}

}  // namespace evenmoe
