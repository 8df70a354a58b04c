#include "comm/memory/host_team.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"

namespace evenmoe::detail {
namespace {

/// The ranks of one host, which gather through the whole team. Hosts may differ in what they gather
/// and how often, as when one fails early, so every round first settles its size.
class HostTeam final : public comm::Team {
 public:
  HostTeam(comm::Team& whole, int size) : whole_(whole), size_(size) {}

  [[nodiscard]] int rank() const override { return whole_.rank() % size_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] int first_rank() const { return whole_.rank() - rank(); }
  [[nodiscard]] bool in_one_process() const override { return whole_.in_one_process(); }
  /// Whether a round was broken off, after which the whole team is out of step.
  [[nodiscard]] bool broken() const { return broken_; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    broken_ = true;
    const std::int64_t width = widest(std::ssize(own), timeout);
    const std::vector<std::byte> records = gather(own, width, timeout);
    for (int rank = 0; rank < size_; ++rank) {
      std::copy_n(records.data() + ((first_rank() + rank) * width), own.size(),
                  all.data() + (rank * own.size()));
    }
    broken_ = false;
  }

  /// Takes part in the other hosts' rounds until all have finished.
  void finish(double timeout) {
    for (std::int64_t width = 0; (width = widest(kFinished, timeout)) != kFinished;)
      gather({}, width, timeout);
  }

 private:
  static constexpr std::int64_t kFinished = -1;

  std::int64_t widest(std::int64_t own, double timeout) {
    std::vector<std::int64_t> all(whole_.size());
    whole_.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)),
                      timeout);
    return std::ranges::max(all);
  }

  std::vector<std::byte> gather(std::span<const std::byte> own, std::size_t width, double timeout) {
    std::vector<std::byte> padded(width);
    std::vector<std::byte> all(width * whole_.size());
    std::ranges::copy(own, padded.begin());
    whole_.all_gather(padded, all, timeout);
    return all;
  }

  comm::Team& whole_;
  int size_;
  bool broken_ = false;
};

}  // namespace

std::shared_ptr<const comm::SymmetricMemory> share_within_hosts(
    comm::Team& team, int ranks_per_host, std::string_view operation,
    const comm::SymmetricOptions& options) {
  HostTeam host(team, ranks_per_host);
  std::shared_ptr<const comm::SymmetricMemory> memory;
  std::optional<Error> failure;
  in_operation(operation, [&] {
    try {
      memory = std::make_shared<const comm::SymmetricMemory>(host, options);
    } catch (const Error& error) {
      if (host.broken()) throw;
      failure.emplace(error.code(), concat("on the host that counts rank ", host.first_rank(),
                                           " as its rank 0, ", error.what()));
    }
    host.finish(options.timeout);
  });
  Bootstrap(team, operation, options.timeout).step([&] {
    if (failure) throw Error(*failure);
  });
  return memory;
}

}  // namespace evenmoe::detail
