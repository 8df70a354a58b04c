#pragma once

#include "core/jobs/forward.hpp"
#include "core/jobs/routing.hpp"

namespace evenmoe::detail::cpu {

void route(const RouteJob& job, Stream stream);
void select(const SelectJob& job, Stream stream);
void routing_tables(const RoutingTablesJob& job);
void route_backward(const RouteBackwardJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
