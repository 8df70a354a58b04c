// Symmetric memory on the CPU, between threads and between real processes.
#include "evenmoe/symmetric.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

#include "comm/bootstrap/deadline.hpp"
#include "comm/memory/descriptors.hpp"
#include "evenmoe/kernel.hpp"
#include "support.hpp"
#include "team_support.hpp"

namespace evenmoe::testing {
namespace {

using comm::SymmetricMemory;
using comm::SymmetricOptions;

const std::size_t kPage = comm::granularity(Device::cpu());

/// Forked processes, which all-gather through a board in shared memory.
class Forks final : public comm::Team {
 public:
  struct Board {
    std::atomic<int> arrivals;
    std::array<std::array<std::byte, comm::kMaxRanks * 512>, 2> rounds;
  };

  Forks(Board& board, int rank, int size) : board_(board), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    auto& slots = board_.rounds.at(++round_ % 2);
    std::ranges::copy(own, &slots.at(rank_ * own.size()));
    ++board_.arrivals;
    for (const auto end = detail::deadline_after(timeout); board_.arrivals < round_ * size_;) {
      if (detail::Deadline::clock::now() > end) throw Error(ErrorCode::kPeerTimeout, "too late");
      std::this_thread::sleep_for(std::chrono::microseconds(100 * size_));
    }
    std::copy_n(slots.begin(), all.size(), all.begin());
  }

 private:
  Board& board_;
  int rank_;
  int size_;
  int round_ = 0;
};

/// Expects every process to pass its checks and leak no descriptor, unless it is killed.
void on_processes(int ranks, const std::function<void(comm::Team&)>& work, int killed = 0) {
  void* memory = mmap(nullptr, sizeof(Forks::Board), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  auto* board = new (memory) Forks::Board{};
  std::vector<pid_t> children;
  std::fflush(stdout);
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    children.push_back(child);
    if (child > 0) continue;
    const auto before = open_descriptors();
    Forks team(*board, rank, ranks);
    EXPECT_NO_THROW(work(team));
    EXPECT_EQ(open_descriptors(), before);
    std::fflush(stdout);
    _exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    if (WIFSIGNALED(status)) {
      --killed;
    } else {
      EXPECT_EQ(status, 0);
    }
  }
  EXPECT_EQ(killed, 0);
  munmap(memory, sizeof(Forks::Board));
}

void exchange_marks(comm::Team& team) {
  const SymmetricMemory memory(team, {.chunk_bytes = kPage, .local_bytes = 2 * kPage});
  ASSERT_EQ(memory.bytes(), (team.size() + 2) * kPage);
  EXPECT_EQ(memory.multicast_data(), nullptr);
  const auto word = [&](int chunk) -> int& {
    return *reinterpret_cast<int*>(memory.data() + (chunk * kPage));
  };
  for (const int chunk : {(team.rank() + 1) % team.size(), team.size() + 1}) {
    EXPECT_EQ(word(chunk), 0);
    word(chunk) = team.rank() + 1;
  }
  barrier(team);
  for (int rank = 0; rank < team.size(); ++rank)
    EXPECT_EQ(word((rank + 1) % team.size()), rank + 1);
  EXPECT_EQ(word(team.size() + 1), team.rank() + 1);
}

TEST(Symmetric, ThreadsShareChunksButNotThePrivateOne) {
  const auto before = open_descriptors();
  for (const int ranks : {1, 3, comm::kMaxRanks}) on_threads(ranks, exchange_marks);
  EXPECT_EQ(open_descriptors(), before);
}

TEST(Symmetric, ProcessesShareChunksButNotThePrivateOne) {
  for (const int ranks : {1, 3, comm::kMaxRanks}) on_processes(ranks, exchange_marks);
}

TEST(Symmetric, AChunkOutlivesItsOwnersMapping) {
  on_processes(3, [](comm::Team& team) {
    std::optional<SymmetricMemory> memory(std::in_place, team,
                                          SymmetricOptions{.chunk_bytes = kPage, .owner = 2});
    EXPECT_EQ(memory->bytes(), kPage);
    if (team.rank() == 2) {
      memory->data()[5] = std::byte{42};
      memory.reset();
    }
    barrier(team);
    if (!memory) return;
    const SymmetricMemory copy = *memory;
    memory.reset();
    EXPECT_EQ(copy.data()[5], std::byte{42});
  });
}

TEST(Symmetric, TakesFarMoreThanTheMachineHasIfLittleIsTouched) {
  on_threads(2, [](comm::Team& team) {
    constexpr std::size_t kChunk = std::size_t{1} << 38;
    const SymmetricMemory memory(team, {.chunk_bytes = kChunk, .local_bytes = kChunk});
    memory.data()[((team.rank() + 1) * kChunk) - 1] = std::byte{7};
    barrier(team);
    EXPECT_EQ(memory.data()[((2 - team.rank()) * kChunk) - 1], std::byte{7});
  });
}

TEST(Symmetric, OneRanksBadOptionsThrowOnAll) {
  const std::vector<std::pair<SymmetricOptions, std::string_view>> cases{
      {{.chunk_bytes = 0}, "chunk_bytes to be positive"},
      {{.chunk_bytes = kPage + 1}, "chunk_bytes to be a multiple"},
      {{.chunk_bytes = SIZE_MAX - kPage + 1}, "chunk_bytes to be at most"},
      {{.chunk_bytes = kPage, .local_bytes = 1}, "local_bytes to be a multiple"},
      {{.chunk_bytes = kPage, .owner = 3}, "owner to be from 0 to 2"},
      {{.chunk_bytes = kPage, .owner = 0, .multicast = true}, "owner to be absent"},
      {{.chunk_bytes = kPage, .timeout = -1}, "timeout to be positive"},
      {{.chunk_bytes = 2 * kPage}, "chunk_bytes to be the same"},
      {{.chunk_bytes = kPage, .owner = 0}, "owner to be the same"},
      {{.chunk_bytes = kPage, .local_bytes = kPage}, "local_bytes to be the same"}};
  on_threads(3, [&](comm::Team& team) {
    for (const auto& [bad, fragment] : cases) {
      const SymmetricOptions own = team.rank() == 1 ? bad : SymmetricOptions{.chunk_bytes = kPage};
      EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"SymmetricMemory: ", fragment, "rank 1"},
                         [&] { const SymmetricMemory memory(team, own); }));
    }
    exchange_marks(team);
  });
}

TEST(Symmetric, SaysWhatIsUnavailable) {
  EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"multicast_granularity", "no multicast"},
                     [] { comm::multicast_granularity(Device::cpu(), 2); }));
  const Device absent = Device::cuda(cuda_device_count());
  EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"granularity"}, [&] { comm::granularity(absent); }));
  EXPECT_TRUE(
      throws(ErrorCode::kUnavailable, {"partition_gpu"}, [&] { comm::partition_gpu(absent, 2); }));
}

TEST(Symmetric, NamesARankThatNeverArrives) {
  const auto team = comm::make_thread_team(2);
  EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"SymmetricMemory: rank 1 "}, [&] {
    const SymmetricMemory memory(*team[0], {.chunk_bytes = kPage, .timeout = 0.05});
  }));
}

TEST(Symmetric, ARankOutOfDescriptorsThrowsOnAll) {
  on_processes(3, [](comm::Team& team) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const int next = detail::Descriptor(open("/dev/null", O_RDONLY)).get();
    // Room for the socket, but not for the descriptor that arrives on it.
    const rlimit tight{.rlim_cur = static_cast<rlim_t>(next + 1), .rlim_max = limit.rlim_max};
    if (team.rank() == 2) setrlimit(RLIMIT_NOFILE, &tight);
    EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"too many files", "on rank 2"},
                       [&] { const SymmetricMemory memory(team, {.chunk_bytes = kPage}); }));
    setrlimit(RLIMIT_NOFILE, &limit);
  });
}

detail::Descriptor file_of_size(int bytes) {
  detail::Descriptor file(memfd_create("test", MFD_CLOEXEC), "memfd_create");
  EXPECT_EQ(ftruncate(file.get(), bytes), 0);
  return file;
}

TEST(Descriptors, GoFromEveryRankToEveryOtherWithinASmallLimit) {
  constexpr int kRanks = 48;
  on_processes(kRanks, [](comm::Team& team) {
    const rlimit limit{.rlim_cur = 512, .rlim_max = 512};  // Far below the 48 * 47 that travel.
    setrlimit(RLIMIT_NOFILE, &limit);
    detail::Bootstrap bootstrap(team, "test", comm::kDefaultTimeout);
    std::vector<int> counts(kRanks);
    ++counts[team.rank()];
    detail::share_descriptors(
        bootstrap, [&] { return file_of_size(team.rank()); },
        [&](int rank, int descriptor) {
          EXPECT_EQ(lseek(descriptor, 0, SEEK_END), rank);
          EXPECT_EQ(fcntl(descriptor, F_GETFD), FD_CLOEXEC);
          ++counts[rank];
        });
    EXPECT_EQ(counts, std::vector(kRanks, 1));
  });
}

TEST(Descriptors, ARankThatDiesMidwayTimesOutTheOthers) {
  const auto work = [](comm::Team& team) {
    barrier(team);
    detail::Bootstrap bootstrap(team, "test", 1.0);
    EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"test: "}, [&] {
      detail::share_descriptors(
          bootstrap, [] { return file_of_size(1); },
          [&](int /*rank*/, int /*descriptor*/) {
            if (team.rank() == 1) std::raise(SIGKILL);
          });
    }));
  };
  on_processes(3, work, 1);
}

TEST(Descriptors, ARankThatDiesAfterItsOwnPartHasGone) {
  using namespace std::chrono_literals;
  const auto work = [](comm::Team& team) {
    barrier(team);
    detail::Bootstrap bootstrap(team, "test", 2.0);
    // Rank 2 calls on rank 1 last, and by then that has reported its own success and died.
    const auto use = [&](int rank, int /*descriptor*/) {
      if (rank != 0) return;
      if (team.rank() == 2) {
        std::this_thread::sleep_for(500ms);
        return;
      }
      std::thread([] {
        std::this_thread::sleep_for(100ms);
        std::raise(SIGKILL);
      }).detach();
    };
    EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"test: "}, [&] {
      detail::share_descriptors(bootstrap, [] { return file_of_size(1); }, use);
      bootstrap.step([] {});
    }));
  };
  on_processes(3, work, 1);
}

}  // namespace
}  // namespace evenmoe::testing
