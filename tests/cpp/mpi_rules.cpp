// What the MPI standard asks of its callers, in a program that mpirun starts on two ranks and that
// initialises MPI itself, for one thread.
#include <gtest/gtest.h>
#include <mpi.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "evenmoe/communicator.hpp"
#include "evenmoe/link.hpp"
#include "evenmoe/mpi.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

using comm::Direction;
using Bytes = std::vector<std::byte>;

constexpr double kTimeout = 30;
constexpr double kInstant = 0.01;
constexpr std::size_t kBeyondEager = std::size_t{1} << 22;

class MpiRules : public ::testing::Test {
 protected:
  void transfer(Direction direction, Bytes& data, double timeout = kTimeout) const {
    const comm::Message message{direction, 1 - team->rank(), 0, data.data(), data.size()};
    link->post({&message, 1}, {})->wait(timeout);
  }
  void barrier() const { team->all_gather({}, {}, kTimeout); }

  std::shared_ptr<comm::Team> team = comm::make_mpi_team({.timeout = kTimeout});
  std::shared_ptr<comm::Link> link = team->connect(Device::cpu(), kTimeout);
};

TEST_F(MpiRules, AnotherThreadIsRefused) {
  std::jthread([&] {
    Bytes data(1);
    EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"MPI_THREAD_SERIALIZED"},
                       [&] { transfer(Direction::kSend, data); }));
    EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"make_mpi_team: ", "MPI_THREAD_SERIALIZED"},
                       [] { comm::make_mpi_team(); }));
  }).join();
}

TEST_F(MpiRules, AnIntercommunicatorIsRefused) {
  MPI_Comm bridge = MPI_COMM_NULL;
  MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, 1 - team->rank(), 0, &bridge);
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"got an intercommunicator"},
                     [&] { comm::make_mpi_team({.communicator = MPI_Comm_c2f(bridge)}); }));
  MPI_Comm_free(&bridge);
}

TEST_F(MpiRules, ARankThatHasLeftIsNotWaitedFor) {
  {
    comm::Communicator communicator(*comm::make_mpi_team(), {.timeout = kTimeout});
    communicator.barrier().wait();
    if (team->rank() == 0) {
      EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"rank 1 left the team"},
                         [&] { communicator.barrier().wait(); }));
    }
  }
  barrier();
}

TEST_F(MpiRules, ALateReceiverGetsWhatWasSentBeforeTheTimeOut) {
  Bytes data(kBeyondEager, std::byte{1});
  if (team->rank() == 0) {
    EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"rank 1"},
                       [&] { transfer(Direction::kSend, data, kInstant); }));
  }
  std::ranges::fill(data, std::byte{2});
  barrier();
  if (team->rank() == 1) {
    transfer(Direction::kReceive, data);
    EXPECT_EQ(std::ranges::count(data, std::byte{1}), std::ssize(data));
  }
  barrier();
}

TEST_F(MpiRules, ALateSenderDoesNotReachAReceiveThatTimedOut) {
  Bytes withdrawn(kBeyondEager, std::byte{0});
  if (team->rank() == 0) {
    EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, {"rank 1"},
                       [&] { transfer(Direction::kReceive, withdrawn, kInstant); }));
  }
  barrier();
  Bytes data(kBeyondEager, static_cast<std::byte>(team->rank()));
  transfer(team->rank() == 0 ? Direction::kReceive : Direction::kSend, data);
  EXPECT_EQ(std::ranges::count(data, std::byte{1}), std::ssize(data));
  EXPECT_EQ(std::ranges::count(withdrawn, std::byte{0}), std::ssize(withdrawn));
}

}  // namespace
}  // namespace evenmoe::testing

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  MPI_Init(&argc, &argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
