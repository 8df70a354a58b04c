// Passes file descriptors between the ranks of one host.
#pragma once

#include <functional>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/posix.hpp"

namespace evenmoe::detail {

/// Collective. Each rank offers what `make` returns, unless that is empty, and is given each other
/// rank's offer in turn. `use` only borrows the descriptor.
void share_descriptors(Bootstrap& bootstrap, const std::function<Descriptor()>& make,
                       const std::function<void(int rank, int descriptor)>& use);

}  // namespace evenmoe::detail
