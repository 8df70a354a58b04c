// What needs no launcher. collective_ranks.cpp runs the collectives themselves.
#include <gtest/gtest.h>

#include "evenmoe/communicator.hpp"
#include "evenmoe/mpi.hpp"
#include "support.hpp"
#include "team_support.hpp"

namespace evenmoe::testing {
namespace {

TEST(Collectives, ABuildWithoutMpiSaysSo) {
  EXPECT_TRUE(
      throws(ErrorCode::kUnavailable, {"no MPI", "libopenmpi-dev"}, [] { comm::make_mpi_team(); }));
}

TEST(Collectives, NcclRefusesTheCpuOrIsMissing) {
  const auto team = comm::make_thread_team(1);
  try {
    comm::make_nccl_link(*team[0], Device::cpu());
    FAIL();
  } catch (const Error& error) {
    const bool missing = error.code() == ErrorCode::kUnavailable;
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, missing ? "has no NCCL" : "device to be a GPU",
                        error.what());
  }
}

TEST(Collectives, ATeamWithoutALinkSaysSo) {
  on_threads(2, [](comm::Team& threads) {
    Strangers team(threads);
    EXPECT_TRUE(throws(ErrorCode::kUnavailable, {"Communicator:", "no link for the CPU"},
                       [&] { const comm::Communicator communicator(team); }));
  });
}

TEST(Collectives, CoalescingMustBeOpenToEnd) {
  comm::Communicator communicator(*comm::make_thread_team(1)[0]);
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"start_coalescing to come first"},
                     [&] { communicator.end_coalescing(); }));
  communicator.start_coalescing();
  EXPECT_FALSE(communicator.end_coalescing());
}

}  // namespace
}  // namespace evenmoe::testing
