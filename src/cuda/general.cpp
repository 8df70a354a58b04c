#include "cuda/kernels.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail::gpu {

void groups(const GroupsJob& /*job*/, const Queue& /*queue*/) {
  throw Error(ErrorCode::kUnavailable, "groups is not built yet");
}
void finish(const FinishJob& /*job*/, const Queue& /*queue*/) {
  throw Error(ErrorCode::kUnavailable, "finish is not built yet");
}

}  // namespace evenmoe::detail::gpu
