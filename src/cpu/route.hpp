#pragma once

#include "core/backward_jobs.hpp"
#include "core/jobs.hpp"

namespace evenmoe::detail::cpu {

void route(const RouteJob& job, Stream stream);
void route_backward(const RouteBackwardJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
