#pragma once

#include <cstdint>
#include <optional>

#include "evenmoe/tensor.hpp"

namespace evenmoe {

inline constexpr int kMaxRouteGroups = 256;

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

/// What a group of experts is rated by.
enum class GroupScore : std::uint8_t {
  kTop2,  ///< Its two best scores summed, as in DeepSeek-V3.
  kMax,   ///< Its best score, as in DeepSeek-V2.
};

struct RouteTensors {
  TensorView logits;  ///< [T, E], any float type and strides.
  /// [E], any float type. Steers the choice, not the weights.
  std::optional<TensorView> bias = std::nullopt;
  TensorView weights;  ///< Output: [T, K] fp32, contiguous.
  TensorView ids;      ///< Output: [T, K] int32, contiguous.
};

struct RouteOptions {
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = true;  ///< Divide a token's weights by their sum plus 1e-20.
  int groups = 1;           ///< Equal runs of experts.
  int top_groups = 1;       ///< How many of the best groups a token may pick from.
  float scale = 1.0F;       ///< Multiplies the weights last.
  GroupScore group_score = GroupScore::kTop2;
};

/// Scores the logits in fp32 and picks each token's K best experts, best first.
///
/// Ties go to the lower expert or group, +0 outranks -0 and NaN outranks every number, so a
/// token always gets K distinct experts. With no bias and one group the logits themselves are
/// ranked, so scores that round to the same value do not tie.
///
/// A score that is NaN gives a weight of 0, and no gradient. Under softmax that is every score of
/// a row that holds NaN or +infinity, or nothing but -infinity. Under kSqrtSoftplus it is also the
/// score of +infinity.
void route(const RouteTensors& tensors, const RouteOptions& options = {}, Stream stream = {});

}  // namespace evenmoe
