#pragma once

#include "core/jobs/general.hpp"

namespace evenmoe::detail::cpu {

void groups(const GroupsJob& job);
void finish(const FinishJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
