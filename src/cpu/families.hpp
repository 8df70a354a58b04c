#pragma once

#include <span>

#include "core/kernel_family.hpp"

namespace evenmoe::detail::cpu {

/// One for each instruction set, whether or not this processor has it.
std::span<const KernelFamily* const> families();

}  // namespace evenmoe::detail::cpu
