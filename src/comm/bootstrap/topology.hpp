// Where the ranks of a team run.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "comm/posix.hpp"

namespace evenmoe::detail {

struct Topology {
  struct Place {
    static Place of(int declared_host = -1) {
      return {.host = this_host(), .declared_host = declared_host, .network = this_network()};
    }

    /// Descriptors pass only within a network namespace.
    [[nodiscard]] bool shares_memory_with(const Place& other) const {
      return declared_host == other.declared_host &&
             (declared_host >= 0 || (host == other.host && network == other.network));
    }

    HostId host;
    int declared_host = -1;  ///< If the user has said which ranks count as one host.
    ino_t network = 0;
  };

  [[nodiscard]] bool on_one_host() const {
    return std::ranges::all_of(places, [&](const Place& place) {
      return place.host == places[0].host && place.declared_host == places[0].declared_host;
    });
  }
  /// The longest equal runs into which the ranks divide, such that each run can share memory. So
  /// hosts of 8 and 4 ranks count as three of 4, and ranks that alternate as hosts of 1.
  [[nodiscard]] int ranks_per_host() const {
    auto run = static_cast<int>(places.size());
    for (int rank = 1; rank < std::ssize(places); ++rank) {
      if (!places[rank].shares_memory_with(places[rank - 1])) run = std::gcd(run, rank);
    }
    return run;
  }

  std::vector<Place> places;  ///< By rank.
};

}  // namespace evenmoe::detail
