// What every tuned kernel needs of a job: 16-bit or fp8 rows, and operands that move 16 bytes at a
// time. The limits on strides are TMA's, and no real tensor comes near them.
#pragma once

#include "core/kernel_family.hpp"

namespace evenmoe::detail {

Unmet check_tuned(const MatmulJob& job);
/// Of a job that check_tuned() accepts: whether its kernels can add MatmulJob::update.
bool takes_update(const MatmulJob& job);
Unmet check_tuned_gradient(const WeightGradientJob& job);

}  // namespace evenmoe::detail
