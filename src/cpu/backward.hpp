#pragma once

#include "core/jobs/backward.hpp"
#include "cpu/routines.hpp"

namespace evenmoe::detail::cpu {

void down_backward(const DownBackwardJob& job, const Routines& routines, Stream stream);
void routing_gradient(const RoutingGradientJob& job, Stream stream);
void weight_gradient(const WeightGradientJob& job, const Routines& routines, Stream stream);
void bias_gradient(const BiasGradientJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
