// fp8 training's copies of its master weights.
#pragma once

#include <optional>

#include "evenmoe/operand.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// Quantises those blocks of `masters`, [E, N, K], that have changed since the last call with these
/// arguments. Both copies are contiguous fp8_block, and `transposed` is [E, K, N]. `fingerprints`
/// is int64, has the shape of copy's scales, and starts as zeros.
void refresh_copies(const TensorView& masters, const Operand& copy,
                    const std::optional<Operand>& transposed, const TensorView& fingerprints,
                    Stream stream);

}  // namespace evenmoe::detail
