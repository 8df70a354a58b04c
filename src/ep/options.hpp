// From a buffer's options to what its ranks have agreed on.
#pragma once

#include <cstdint>
#include <memory>

#include "ep/transport.hpp"

namespace evenmoe::detail {

inline constexpr int kMaxPadding = 1 << 16;

/// As Python spells it.
const char* name_of(ep::Transport transport);

/// NvS, for ranks that each send up to `picks`.
std::int64_t rows_on_rank(std::int64_t picks, std::int64_t local_experts, int padding, int ranks,
                          bool balanced, std::int64_t max_replicas);

/// The caller has checked that the options are in range and that a rank's rows fit an int.
Geometry geometry_for(const ep::BufferOptions& options, int rank, int ranks,
                      int ranks_per_host = 1);

/// With the geometry of a transport over a link, for which each run of so many ranks is a host.
TransportConfig for_messages(TransportConfig config, int ranks_per_host);

/// Collective. Throws on every rank if any has bad options, or they differ.
TransportConfig agree_on(std::shared_ptr<comm::Team> team, const ep::BufferOptions& options);

}  // namespace evenmoe::detail
