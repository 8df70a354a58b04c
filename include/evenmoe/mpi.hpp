// Ranks that mpirun started. Link with evenmoe::mpi; evenmoe::evenmoe itself needs no libmpi.
#pragma once

#include <memory>
#include <optional>

#include "evenmoe/team.hpp"

namespace evenmoe::comm {

struct MpiOptions {
  std::optional<int> communicator = std::nullopt;  ///< From MPI_Comm_c2f(); by default the world.
  bool nccl = true;  ///< GPU tensors travel over NCCL; otherwise over MPI, through host memory.
  double timeout = kDefaultTimeout;
};

/// Collective. If the program has not initialised MPI, this does, and finalises it at exit. Throws
/// kUnavailable if this build had no MPI. evenmoe makes one MPI call at a time; below
/// MPI_THREAD_SERIALIZED it refuses any thread but the one that initialised MPI.
std::shared_ptr<Team> make_mpi_team(const MpiOptions& options = {});

}  // namespace evenmoe::comm
