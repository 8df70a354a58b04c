// Symmetric memory for each host of a team.
#pragma once

#include <memory>
#include <string_view>

#include "evenmoe/symmetric.hpp"

namespace evenmoe::detail {

/// Collective. Each run of `ranks_per_host` ranks gets a range of its own, with a chunk for each of
/// them. If that fails on one host it throws on all.
std::shared_ptr<const comm::SymmetricMemory> share_within_hosts(
    comm::Team& team, int ranks_per_host, std::string_view operation,
    const comm::SymmetricOptions& options);

}  // namespace evenmoe::detail
