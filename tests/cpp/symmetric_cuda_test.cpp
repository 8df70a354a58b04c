// Symmetric GPU memory and partitions against a fake driver, which needs no GPU.
#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "comm/memory/cuda/partition.hpp"
#include "comm/memory/mapping.hpp"
#include "evenmoe/symmetric.hpp"
#include "support.hpp"
#include "symmetric_fake_driver.hpp"
#include "team_support.hpp"

namespace evenmoe::testing {
namespace {

using comm::SymmetricMemory;
using comm::SymmetricOptions;
using detail::kByDescriptor;
using detail::kByFabric;

constexpr int kRanks = 3;
constexpr std::size_t kChunk = kMulticastGranule;
const std::set<int> kAllGpus{0, 1, 2, 3};

// NOLINTBEGIN(concurrency-mt-unsafe): no rank runs while the environment changes.
class FakeGpus : public ::testing::Test {
 protected:
  void SetUp() override { request(nullptr); }
  void TearDown() override { request(nullptr); }

  static void request(const char* ours, const char* theirs = nullptr) {
    setenv("EVENMOE_MEM_HANDLE_TYPE", ours == nullptr ? "" : ours, 1);
    setenv("MOONEP_MEM_HANDLE_TYPE", theirs == nullptr ? "" : theirs, 1);
  }
};
// NOLINTEND(concurrency-mt-unsafe)

void as_processes(const std::function<void(comm::Team&)>& work) {
  on_threads(kRanks, [&](comm::Team& threads) {
    Strangers team(threads);
    work(team);
  });
}

/// On GPUs 3, 2 and 1.
SymmetricOptions options_for(const comm::Team& team, bool multicast = false) {
  return {.device = Device::cuda(kRanks - team.rank()),
          .chunk_bytes = kChunk,
          .local_bytes = kChunk,
          .multicast = multicast};
}

void check_sharing(comm::Team& team, const SymmetricMemory& memory) {
  EXPECT_EQ(std::count(memory.data(), memory.data() + memory.bytes(), std::byte{0}),
            memory.bytes());
  barrier(team);
  const std::size_t chunks = memory.bytes() / kChunk;
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    memory.data()[(chunk * kChunk) + team.rank()] = std::byte{1};
  }
  barrier(team);
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    const std::byte* start = memory.data() + (chunk * kChunk);
    EXPECT_EQ(std::count(start, start + kChunk, std::byte{1}), chunk < kRanks ? kRanks : 1);
  }
}

void share(comm::Team& team) { check_sharing(team, SymmetricMemory(team, options_for(team))); }

void expect_refusal(ErrorCode code, std::string_view fragment, bool multicast = false) {
  as_processes([&](comm::Team& team) {
    EXPECT_TRUE(throws(code, {"SymmetricMemory: ", fragment},
                       [&] { const SymmetricMemory memory(team, options_for(team, multicast)); }));
  });
}

TEST_F(FakeGpus, AllRanksLearnOfALinkWithoutAtomics) {
  const FakeDriver driver({.over_pcie = {2}});
  as_processes([](comm::Team& team) {
    detail::Bootstrap bootstrap(team, "Buffer", comm::kDefaultTimeout);
    detail::require_peer_atomics(bootstrap, team.rank() % 2);
    detail::require_peer_atomics(bootstrap, 2);
    EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"rank 2's GPU has no native atomics"},
                       [&] { detail::require_peer_atomics(bootstrap, team.rank()); }));
  });
}

TEST_F(FakeGpus, TakeFabricHandlesOnlyIfAllCanAllocateThem) {
  struct Case {
    std::set<int> fabric;
    const char* ours;
    const char* theirs;
    detail::HandleType expected;
  };
  for (const Case& test :
       {Case{{}, nullptr, nullptr, kByDescriptor}, Case{{1, 3}, "auto", nullptr, kByDescriptor},
        Case{kAllGpus, nullptr, nullptr, kByFabric}, Case{kAllGpus, nullptr, "FD", kByDescriptor},
        Case{kAllGpus, "Auto", "fd", kByFabric}, Case{kAllGpus, "fabric", "fd", kByFabric}}) {
    const FakeDriver driver({.fabric = test.fabric});
    request(test.ours, test.theirs);
    as_processes(share);
    EXPECT_EQ(driver.record().imported, std::set{test.expected});
    EXPECT_EQ(driver.record().synchronizations, kRanks);
  }
}

TEST_F(FakeGpus, TakeDescriptorsIfFabricMemoryCannotBeExported) {
  const FakeDriver driver({.fabric = kAllGpus, .imex = false});
  as_processes(share);
  EXPECT_EQ(driver.record().imported, std::set{kByDescriptor});
}

TEST_F(FakeGpus, RefuseARequestThatCannotBeMet) {
  const FakeDriver driver({.fabric = {2}});
  request("fabric");
  expect_refusal(ErrorCode::kUnavailable, "ranks 0 and 2 cannot share memory by fabric");
  request(nullptr, "nvlink");
  expect_refusal(ErrorCode::kInvalidArgument, "MOONEP_MEM_HANDLE_TYPE to be 'auto', 'fd' or");
  request(nullptr);
  expect_refusal(ErrorCode::kUnavailable, "GPU 3 has no multicast", true);
}

TEST_F(FakeGpus, HaveTheGranularityOfTheirCoarsestUsableHandle) {
  const FakeDriver driver({.fabric = {1}, .multicast = true});
  EXPECT_EQ(comm::granularity(Device::cuda(0)), kGranule);
  EXPECT_EQ(comm::granularity(Device::cuda(1)), kFabricGranule);
  EXPECT_EQ(comm::multicast_granularity(Device::cuda(0), 2), kMulticastGranule);
  EXPECT_TRUE(
      throws(ErrorCode::kUnavailable, {"no GPU 4"}, [] { comm::granularity(Device::cuda(4)); }));
}

TEST_F(FakeGpus, ShareOneOwnersChunk) {
  for (const auto& fabric : {std::set<int>{}, kAllGpus}) {
    const FakeDriver driver({.fabric = fabric});
    as_processes([](comm::Team& team) {
      const SymmetricMemory memory(team,
                                   {.device = Device::cuda(0), .chunk_bytes = kChunk, .owner = 1});
      EXPECT_EQ(memory.bytes(), kChunk);
      check_sharing(team, memory);
    });
  }
}

TEST_F(FakeGpus, ThreadsImportNothingAndOnOneGpuShareAddresses) {
  const FakeDriver driver;
  on_threads(kRanks, share);
  std::array<std::byte*, kRanks> addresses{};
  on_threads(kRanks, [&](comm::Team& team) {
    const SymmetricMemory memory(team, {.device = Device::cuda(2), .chunk_bytes = kChunk});
    addresses.at(team.rank()) = memory.data();
    check_sharing(team, memory);
  });
  EXPECT_EQ(std::ranges::count(addresses, addresses[0]), kRanks);
  EXPECT_TRUE(driver.record().imported.empty());
}

TEST_F(FakeGpus, BindEveryChunkToOneMulticastObject) {
  for (const auto& fabric : {std::set<int>{}, kAllGpus}) {
    const FakeDriver driver({.fabric = fabric, .multicast = true});
    const auto work = [&](comm::Team& team) {
      const SymmetricMemory memory(team, options_for(team, true));
      EXPECT_EQ(driver.record().bindings, kRanks);
      if (team.rank() == 1) memory.multicast_data()[kChunk - 1] = std::byte{9};
      check_sharing(team, memory);
      EXPECT_EQ(memory.multicast_data()[kChunk - 1], std::byte{9});
    };
    as_processes(work);
    on_threads(kRanks, work);
  }
}

TEST_F(FakeGpus, RefuseMulticastOnASharedGpu) {
  const FakeDriver driver({.multicast = true});
  as_processes([](comm::Team& team) {
    const SymmetricOptions options{
        .device = Device::cuda(team.rank() % 2), .chunk_bytes = kChunk, .multicast = true};
    EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"ranks 0 and 2 share one"},
                       [&] { const SymmetricMemory memory(team, options); }));
  });
}

/// Fails each of one rank's driver calls in turn. Returns how many there were.
int fail_every_call(const FakeMachine& machine, int victim, bool one_gpu) {
  const std::string culprit = "(on rank " + std::to_string(victim) + ")";
  for (int call = 1;; ++call) {
    const FakeDriver driver(machine);
    for (const int gpu : kAllGpus) comm::granularity(Device::cuda(gpu));  // Probes.
    std::atomic<int> failures = 0;
    std::atomic<bool> injected = false;
    const auto work = [&](comm::Team& team) {
      const SymmetricOptions options =
          one_gpu ? SymmetricOptions{.device = Device::cuda(0), .chunk_bytes = kChunk}
                  : options_for(team, true);
      if (team.rank() == victim) FakeDriver::fail_call(call);
      if (throws(ErrorCode::kDevice, {"injected", culprit},
                 [&] { const SymmetricMemory memory(team, options); })) {
        ++failures;
      }
      if (team.rank() == victim) injected = !FakeDriver::failure_pending();
    };
    one_gpu ? on_threads(kRanks, work) : as_processes(work);
    EXPECT_EQ(failures, injected ? kRanks : 0) << "call " << call << " on rank " << victim;
    if (!injected) return call - 1;
  }
}

TEST_F(FakeGpus, AnyFailureOnOneRankThrowsOnAllAndLeaksNothing) {
  for (const int victim : {0, 2}) {
    EXPECT_GT(fail_every_call({.multicast = true}, victim, false), 20);
    EXPECT_GT(fail_every_call({.fabric = kAllGpus, .multicast = true}, victim, false), 20);
  }
  EXPECT_GT(fail_every_call({}, 0, true), 10);
}

TEST_F(FakeGpus, SplitIntoEqualShares) {
  struct Case {
    unsigned parts;
    unsigned share;
    bool coscheduled;
  };
  for (const auto [parts, share, coscheduled] :
       {Case{2, 64, false}, Case{3, 40, true}, Case{4, 32, false}, Case{8, 16, false},
        Case{7, 16, true}, Case{20, 6, false}}) {
    const FakeDriver driver;
    std::set<void*> streams;
    for (const Stream stream : detail::create_partitions(detail::Gpu::at(1), parts)) {
      streams.insert(stream.handle);
    }
    EXPECT_EQ(streams.size(), parts);
    EXPECT_EQ(driver.record().partitions, std::vector(parts, share));
    EXPECT_EQ(driver.record().split_flags == 0, coscheduled);
  }
}

TEST_F(FakeGpus, AFailedSplitLeavesNoContext) {
  const FakeDriver driver;
  const detail::Gpu& gpu = detail::Gpu::at(0);
  for (int call = 1; call <= 6; ++call) {
    FakeDriver::fail_call(call);
    EXPECT_TRUE(
        throws(ErrorCode::kDevice, {"injected"}, [&] { detail::create_partitions(gpu, 2); }));
    EXPECT_TRUE(driver.record().partitions.empty());
  }
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"partition_gpu", "from 1 to 66, got 67"},
                     [] { comm::partition_gpu(Device::cuda(0), 67); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"partition_gpu", "be a GPU"},
                     [] { comm::partition_gpu(Device::cpu(), 2); }));
}

}  // namespace
}  // namespace evenmoe::testing
