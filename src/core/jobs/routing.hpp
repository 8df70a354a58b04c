// What routing() and the routers' backward ask of a backend, besides the sort. See forward.hpp.
#pragma once

#include <array>
#include <cstdint>

#include "core/jobs/forward.hpp"
#include "evenmoe/routing.hpp"

namespace evenmoe::detail {

/// Fills route.ids and route.weights, by slot. A dead token's ids are -1, and the weight of an id
/// of -1 is unspecified. route has the default options and no bias.
struct SelectJob {
  RouteJob route;
  Matrix given;        ///< [tokens, top_k], in place of the selection; or absent.
  Matrix live_tokens;  ///< One integer, or absent.
  int kept_experts = 0;
  bool softmax_first = false;

  [[nodiscard]] EVENMOE_HOST_DEVICE bool is_dead(std::int64_t token) const {
    return live_tokens.data != nullptr && token >= live_tokens.integer_at(0);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int given_id(std::int64_t token, int pick) const {
    const std::int64_t id = given.integer_at(given.offset(token, pick));
    return id < 0 || id >= route.experts ? -1 : static_cast<int>(id);
  }

  /// Whether a given pick goes after the token's others. Picks that ascend are in that order.
  [[nodiscard]] EVENMOE_HOST_DEVICE bool moves_back(int id) const {
    return kept_experts < route.experts && (id < 0 || id >= kept_experts);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE Matrix ids() const {
    return {
        .data = route.ids, .row_stride = route.top_k, .column_stride = 1, .dtype = DType::kInt32};
  }
};

/// The experts' offsets in tiles of one height and, unless null, what else that height has.
struct TileTable {
  int height = 1;
  std::int32_t* offsets = nullptr;  ///< [experts + 1]
  std::int32_t* counts = nullptr;   ///< [experts]: the tiles of each.
  std::int32_t* map = nullptr;      ///< [RoutingTablesJob::tiles]
};

EVENMOE_HOST_DEVICE constexpr std::int32_t tile_entry(int tile, int expert) {
  return static_cast<std::int32_t>((static_cast<std::uint32_t>(tile) << 16) + expert);
}

/// Turns an unpadded Layout, which may have no groups, into routing()'s outputs. Fills the tail of
/// layout.row_slot.
struct RoutingTablesJob {
  static constexpr int kTables = 1 + kRoutingBlockSizes.size();

  Layout layout;
  const float* slot_weights = nullptr;
  Matrix row_weights;  ///< [slots, 1], contiguous.
  int slots = 0;
  int experts = 0;
  int tiles = 0;
  std::array<TileTable, kTables> tables;

  [[nodiscard]] EVENMOE_HOST_DEVICE int rows() const {
    if (layout.max_groups == 0) return 0;
    const Group last = layout.groups[layout.max_groups - 1];
    return last.first_row + last.rows;
  }
};

/// The backward pass of route() or of routing().
///
/// With s the scores, D their sum over the picks plus epsilon (1 unless renormalised) and
/// g[j] = scale * (dw[j] - (renormalised ? sum(dw * s) / D : 0)) / D, a logit's gradient is
///   sigmoid:  g * s * (1 - s) at the picks, else 0
///   softmax:  s * (g - sum(g * s)), with g = 0 off the picks; if renormalised the sum counts as 0.
/// A score of NaN counts as 0, and the dw of a score of 0 as 0.
/// A token's ids are distinct; one outside [0, experts) is skipped.
struct RouteBackwardJob {
  Matrix logits;
  Matrix ids;
  Matrix grad_weights;
  Matrix grad_logits;  ///< With a column stride of 1.
  std::int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  RouteOptions options;
  /// For routing(). Then grad_weights is [slots, 1] by row, a slot without a row has no gradient,
  /// and a token without any is not read.
  const std::int32_t* slot_row = nullptr;
  bool softmax_over_picks = false;

  /// Not trusted: -1 for a row that does not exist.
  [[nodiscard]] EVENMOE_HOST_DEVICE int row_of(std::int64_t token, int pick) const {
    const int row = slot_row[(token * top_k) + pick];
    return row >= 0 && row < tokens * top_k ? row : -1;
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE RouteJob forward() const {
    return {.logits = logits, .experts = experts, .top_k = top_k, .options = options};
  }
};

}  // namespace evenmoe::detail
