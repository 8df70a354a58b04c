#include "cpu/general.hpp"

#include "evenmoe/error.hpp"

namespace evenmoe::detail::cpu {

void groups(const GroupsJob& /*job*/, Stream /*stream*/) {
  throw Error(ErrorCode::kUnavailable, "groups is not built yet");
}
void finish(const FinishJob& /*job*/, Stream /*stream*/) {
  throw Error(ErrorCode::kUnavailable, "finish is not built yet");
}

}  // namespace evenmoe::detail::cpu
