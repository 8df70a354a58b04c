// The routers' jobs, for the operations that share them.
#pragma once

#include "core/jobs/routing.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

/// Checks the arguments of route(). The job may have no tokens.
RouteJob route_job(const RouteTensors& tensors, const RouteOptions& options);

/// Checks the gradient of the logits. The caller has checked the other tensors.
inline RouteBackwardJob route_backward_job(const Checker& check, const TensorView& logits,
                                           const TensorView& ids, const TensorView& grad_weights,
                                           const TensorView& grad_logits,
                                           const RouteOptions& options) {
  check.tensor("the gradient of logits", grad_logits, Elements::kFloat,
               {{"T", logits.size(0)}, {"E", logits.size(1)}});
  check.contiguous_rows("the gradient of logits", grad_logits);
  return {.logits = as_matrix(logits),
          .ids = as_matrix(ids),
          .grad_weights = as_matrix(grad_weights),
          .grad_logits = as_matrix(grad_logits),
          .tokens = logits.size(0),
          .experts = static_cast<int>(logits.size(1)),
          .top_k = static_cast<int>(ids.size(1)),
          .options = options};
}

}  // namespace evenmoe::detail
