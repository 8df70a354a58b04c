// The router together with the tables that a ragged matmul reads.
//
// Slot s = t * K + j is pick j of token t, and there are G = T * K. Sorting the live slots stably
// by expert numbers the rows, of which there are R. L is the experts kept: E / simulated_ep.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "evenmoe/tensor.hpp"

namespace evenmoe {

/// The tile heights that token_offs_pad and block_pid_map have a row for.
inline constexpr std::array<int, 4> kRoutingBlockSizes{16, 32, 64, 128};

struct RoutingInputs {
  TensorView logits;  ///< [T, E], any float type and strides.
  /// [T, K], int32 or int64, distinct for a token: replaces the selection and keeps its order. An
  /// id outside [0, E) is dead, and takes no part in a softmax over the picks.
  std::optional<TensorView> expt_indx = std::nullopt;
  /// One int32 or int64 on the device. The tokens from there on are dead, and are never read.
  std::optional<TensorView> n_rows = std::nullopt;
};

/// All contiguous, and int32 but for the first. An entry of block_pid_map overflows if its expert
/// has more than 32,768 tiles.
struct RoutingOutputs {
  TensorView gate_scal;       ///< [G], of the logits' type: each row's weight, then zeros.
  TensorView row_slot;        ///< [G]: each row's slot, then -1. gather.src and scatter.dst.
  TensorView slot_row;        ///< [G]: each slot's row, or -1. gather.dst and scatter.src.
  TensorView ids;             ///< [T, K]: each slot's expert, kept or not, or -1.
  TensorView hist;            ///< [L]: each expert's rows.
  TensorView token_offs_raw;  ///< [L + 1]: their prefix sums, from 0 to R.
  TensorView token_offs_pad;  ///< [4, L + 1]: the prefix sums of each expert's tiles.
  TensorView block_pid_map;   ///< [4, tiles]: (b << 16) + e for tile b of expert e, then -1.
};

struct RoutingOptions {
  int top_k = 0;
  /// Take the softmax over all experts, round it to the logits' type, and pick from that.
  /// Otherwise the logits are picked from, and the softmax is over the picks.
  bool sm_first = false;
  /// Divides E. Picks of experts from L on die after the softmax, and a token's other picks move
  /// to its first slots.
  int simulated_ep = 1;
};

struct RoutingSizes {
  std::int64_t tiles = 0;
  std::size_t workspace_bytes = 0;
};

RoutingSizes routing_sizes(std::int64_t tokens, std::int64_t experts,
                           const RoutingOptions& options);

/// Picks each token's K best experts, ranked as route() ranks them, and lists them by ascending
/// expert. The softmax runs in fp32.
void routing(const RoutingInputs& inputs, const RoutingOutputs& outputs,
             const RoutingOptions& options, Workspace workspace, Stream stream = {});

struct RoutingGradients {
  TensorView gate_scal;  ///< [G], any float type and stride. Entries from R on are not read.
  TensorView logits;     ///< Output: [T, E], any float type, with contiguous rows.
};

/// `ids` and `slot_row` are what routing() gave for these logits and options.
void routing_backward(const TensorView& logits, const TensorView& ids, const TensorView& slot_row,
                      const RoutingGradients& gradients, const RoutingOptions& options,
                      Stream stream = {});

}  // namespace evenmoe
