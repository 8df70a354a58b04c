#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <iterator>
#include <memory>
#include <string>
#include <thread>
#include <utility>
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

/// Threads whose link shows each batch to a function before it posts, and an empty one after it has
/// waited. The function may sleep or throw.
class Watched final : public comm::Team {
 public:
  using Watch = std::function<void(std::span<const comm::Message>)>;

  Watched(std::shared_ptr<comm::Team> threads, Watch watch)
      : threads_(std::move(threads)), watch_(std::move(watch)) {}

  [[nodiscard]] int rank() const override { return threads_->rank(); }
  [[nodiscard]] int size() const override { return threads_->size(); }
  [[nodiscard]] bool in_one_process() const override { return true; }
  [[nodiscard]] std::shared_ptr<detail::StatusBoard> board() const override {
    return threads_->board();
  }
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    threads_->all_gather(own, all, timeout);
  }
  std::shared_ptr<comm::Link> connect(Device device, double timeout) override {
    return std::make_shared<WatchedLink>(threads_->connect(device, timeout), watch_);
  }

 private:
  class WatchedBatch final : public comm::Batch {
   public:
    WatchedBatch(std::unique_ptr<comm::Batch> batch, Watch watch)
        : batch_(std::move(batch)), watch_(std::move(watch)) {}

    void wait(double timeout) override {
      batch_->wait(timeout);
      watch_({});
    }

   private:
    std::unique_ptr<comm::Batch> batch_;
    Watch watch_;
  };

  class WatchedLink final : public comm::Link {
   public:
    WatchedLink(std::shared_ptr<comm::Link> link, Watch watch)
        : link_(std::move(link)), watch_(std::move(watch)) {}

    [[nodiscard]] std::string name() const override { return link_->name(); }
    [[nodiscard]] int rank() const override { return link_->rank(); }
    [[nodiscard]] int size() const override { return link_->size(); }
    std::unique_ptr<comm::Batch> post(std::span<const comm::Message> messages,
                                      Stream stream) override {
      watch_(messages);
      link_->site = site;
      return std::make_unique<WatchedBatch>(link_->post(messages, stream), watch_);
    }

   private:
    std::shared_ptr<comm::Link> link_;
    Watch watch_;
  };

  std::shared_ptr<comm::Team> threads_;
  Watch watch_;
};

/// It is set while this exists.
class EnvironmentVariable {
 public:
  // NOLINTBEGIN(concurrency-mt-unsafe)
  EnvironmentVariable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ~EnvironmentVariable() { unsetenv(name_); }
  // NOLINTEND(concurrency-mt-unsafe)
  EnvironmentVariable(const EnvironmentVariable&) = delete;
  EnvironmentVariable& operator=(const EnvironmentVariable&) = delete;

 private:
  const char* name_;
};

/// While it exists, each run of so many ranks counts as a host. No rank may be running yet.
class DeclaredHosts : EnvironmentVariable {
 public:
  explicit DeclaredHosts(int ranks)
      : EnvironmentVariable("EVENMOE_RANKS_PER_HOST", std::to_string(ranks).c_str()) {}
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
