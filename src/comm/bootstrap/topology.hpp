// Where the ranks of a team run.
#pragma once

#include <algorithm>
#include <vector>

#include "comm/posix.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

struct Topology {
  struct Place {
    static Place of(Device device) { return {.host = this_host(), .device = device.index}; }
    friend bool operator==(const Place&, const Place&) = default;

    HostId host;
    int device;  ///< As the rank's own process numbers them.
  };

  [[nodiscard]] bool on_one_host() const {
    return std::ranges::count(places, places.front().host, &Place::host) == std::ssize(places);
  }
  [[nodiscard]] bool shares_a_device() const {
    return std::ranges::any_of(
        places, [&](const Place& place) { return std::ranges::count(places, place) > 1; });
  }

  std::vector<Place> places;  ///< By rank.
};

}  // namespace evenmoe::detail
