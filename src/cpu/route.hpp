#pragma once

#include "core/jobs.hpp"

namespace evenmoe::detail::cpu {

void route(const RouteJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
