// The NCCL link, in a build without it.
#include "evenmoe/error.hpp"
#include "evenmoe/team.hpp"

namespace evenmoe::comm {

std::shared_ptr<Link> make_nccl_link(Team& /*team*/, Device /*device*/, double /*timeout*/) {
  throw Error(ErrorCode::kUnavailable,
              "make_nccl_link: this build of evenmoe has no NCCL; build it again with nvcc on PATH "
              "and nccl.h beside CUDA's headers or under NCCL_ROOT");
}

}  // namespace evenmoe::comm
