// The kernels that build a Layout, and align_block_size's view of one.
#pragma once

#include "core/jobs/forward.hpp"

namespace evenmoe::detail::cpu {

void sort(const SortJob& job, Stream stream);
void batch(const BatchJob& job);
void block_view(const BlockViewJob& job);

}  // namespace evenmoe::detail::cpu
