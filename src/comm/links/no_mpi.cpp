// The MPI team, in a build without it.
#include "evenmoe/error.hpp"
#include "evenmoe/mpi.hpp"

namespace evenmoe::comm {

std::shared_ptr<Team> make_mpi_team(const MpiOptions& /*options*/) {
  throw Error(ErrorCode::kUnavailable,
              "make_mpi_team: this build of evenmoe has no MPI; install one (Debian: "
              "libopenmpi-dev) and build it again");
}

}  // namespace evenmoe::comm
