#pragma once

#include <filesystem>
#include <functional>
#include <iterator>
#include <memory>
#include <thread>
#include <vector>

#include "evenmoe/team.hpp"

namespace evenmoe::testing {

/// Threads that do not say so, and therefore share memory the way processes do.
class Strangers final : public comm::Team {
 public:
  explicit Strangers(comm::Team& threads) : threads_(threads) {}

  [[nodiscard]] int rank() const override { return threads_.rank(); }
  [[nodiscard]] int size() const override { return threads_.size(); }
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    threads_.all_gather(own, all, timeout);
  }

 private:
  comm::Team& threads_;
};

inline void on_threads(int ranks, const std::function<void(comm::Team&)>& work) {
  const auto team = comm::make_thread_team(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (const auto& member : team) threads.emplace_back([&] { work(*member); });
}

inline void barrier(comm::Team& team) { team.all_gather({}, {}, comm::kDefaultTimeout); }

inline auto open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

}  // namespace evenmoe::testing
