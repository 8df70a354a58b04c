#include "evenmoe/route.hpp"

#include "core/jobs/forward.hpp"
#include "core/message.hpp"
#include "evenmoe/backward.hpp"
#include "ops/check.hpp"
#include "ops/route_jobs.hpp"

namespace evenmoe {
namespace {

using detail::concat;
using detail::Elements;

void check_routing(const detail::Checker& check, const TensorView& logits,
                   const RouteOptions& options) {
  check.tensor("logits", logits, Elements::kFloat, {{"T"}, {"E"}});
  const std::int64_t tokens = logits.size(0);
  const std::int64_t experts = logits.size(1);
  check.range("the number of tokens in logits", tokens, 0, detail::kMaxRows);
  check.range("the number of experts in logits", experts, 1, kMaxExperts);

  check.range("scoring", static_cast<int>(options.scoring), 0,
              static_cast<int>(Scoring::kSqrtSoftplus));
  check.range("groups", options.groups, 1, kMaxRouteGroups);
  if (experts % options.groups != 0) {
    check.fail("groups", concat("divide the ", experts, " experts"), concat(options.groups));
  }
  check.range("top_groups", options.top_groups, 1, options.groups);
  check.range("group_score", static_cast<int>(options.group_score), 0,
              static_cast<int>(GroupScore::kMax));
  check.finite("scale", options.scale);
}

}  // namespace

detail::RouteJob detail::route_job(const RouteTensors& tensors, const RouteOptions& options) {
  const Checker check("route", "logits", tensors.logits.device());
  check_routing(check, tensors.logits, options);
  const std::int64_t tokens = tensors.logits.size(0);
  const std::int64_t experts = tensors.logits.size(1);
  if (tensors.bias) check.tensor("bias", *tensors.bias, Elements::kFloat, {{"E", experts}});
  check.tensor("ids", tensors.ids, DType::kInt32, {{"T", tokens}, {"K"}});
  const std::int64_t top_k = tensors.ids.size(1);
  check.range("top_k", top_k, 1, experts / options.groups * options.top_groups);
  check.tensor("weights", tensors.weights, DType::kFloat32, {{"T", tokens}, {"K", top_k}});
  check.contiguous("ids", tensors.ids);
  check.contiguous("weights", tensors.weights);
  return {.logits = as_matrix(tensors.logits),
          .bias = as_matrix(tensors.bias),
          .weights = tensors.weights.data<float>(),
          .ids = tensors.ids.data<std::int32_t>(),
          .tokens = tokens,
          .experts = static_cast<int>(experts),
          .top_k = static_cast<int>(top_k),
          .options = options};
}

void route(const RouteTensors& tensors, const RouteOptions& options, Stream stream) {
  const detail::RouteJob job = detail::route_job(tensors, options);
  const detail::Backend& backend =
      detail::Checker("route", "logits", tensors.logits.device()).backend();
  if (job.tokens > 0) backend.run(job, stream);
}

void route_backward(const TensorView& logits, const TensorView& ids,
                    const RouteGradients& gradients, const RouteOptions& options, Stream stream) {
  const detail::Checker check("route_backward", "logits", logits.device());
  check_routing(check, logits, options);
  const detail::Axis tokens{"T", logits.size(0)};
  check.tensor("ids", ids, Elements::kInteger, {tokens, {"K"}});
  check.range("top_k", ids.size(1), 1, logits.size(1));
  check.tensor("the gradient of weights", gradients.weights, Elements::kFloat,
               {tokens, {"K", ids.size(1)}});
  const detail::RouteBackwardJob job =
      route_backward_job(check, logits, ids, gradients.weights, gradients.logits, options);

  const detail::Backend& backend = check.backend();
  if (tokens.size > 0) backend.run(job, stream);
}

}  // namespace evenmoe
