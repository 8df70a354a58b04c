#pragma once

#include <cstdint>

namespace evenmoe::detail {

/// A graph's replays are out of the host's sight, and record no events. So their own work counts,
/// in the host's memory, the runs of messages that it has come to and those that it has passed.
struct ReplayProgress {
  std::uint32_t started;
  std::uint32_t finished;
};

}  // namespace evenmoe::detail
