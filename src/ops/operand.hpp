#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "core/jobs/forward.hpp"
#include "evenmoe/operand.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {

const FormatTraits& checked_format(const Checker& check, std::string_view name, Format format);

/// "mxfp8, fp8 or fp8_row", for an error message.
std::string names_of_formats(bool (*wanted)(const FormatTraits&));

void check_has_fast_layout(const Checker& check, std::string_view name, FastContents contents);

/// Its zero points or its global scales.
inline const std::optional<TensorView>& extra_of(const Operand& operand) {
  return operand.zeros ? operand.zeros : operand.global_scales;
}

/// Checks an operand's types, the shape of its values against two or three axes, and its scales.
/// One without a format may be of any float type, fp8 included.
StoredStack checked_operand(const Checker& check, std::string_view name, const Operand& operand,
                            std::initializer_list<Axis> axes);

/// Of an operand that has been checked.
StoredStack stack_of(const Operand& operand);

/// A stack's rows as a matmul's channels or, `transposed`, as its depth.
ExpertWeights as_weights(const StoredStack& stack, bool transposed = false);

/// The workspace must hold none of its tensors.
void check_apart(const Checker& check, Workspace workspace, std::string_view name,
                 const Operand& operand);

}  // namespace evenmoe::detail
