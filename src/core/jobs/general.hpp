// What the general grouped matmul asks of a backend, besides the matmul. See forward.hpp.
#pragma once

#include <cstdint>

#include "core/jobs/forward.hpp"

namespace evenmoe::detail {

/// Builds a Layout from the caller's tables, which are not trusted: no value in them can make a
/// kernel leave its tensors. Zeroes the claims. Expert e's rows follow those of e - 1.
struct GroupsJob {
  /// [experts, 1], int32 or int64: where each expert's rows end, clamped to the ends before it and
  /// to max_rows. If absent, every expert has max_rows / experts.
  Matrix ends;
  int experts = 0;
  int max_rows = 0;
  /// [max_rows, 1] or absent. Copied to layout.row_slot, clamped to [0, slots).
  Matrix row_slot;
  /// [slots, 1] or absent. Copied to layout.slot_row, with -1 for a row that no group has.
  /// If only this is absent, slot s has row s.
  Matrix slot_row;
  int slots = 0;
  Layout layout;  ///< Its max_groups is at least 1.
};

/// Ends a matmul that could not write the result itself. Output row t is the sum in fp32, by
/// ascending j, of rows slot_row[t * top_k + j], skipping -1; with a top_k of 0 it is row t, for
/// the rows of every group. It is stored by `encoder`, in matmul.output_dtype.
///
/// A row comes from the matmul's partial sums if it has them: they are added by ascending split,
/// and then given the matmul's bias, terms and activation. Otherwise it is read from its output,
/// times its scale. If `out` is that output, only the rows of -1 are written, with zeros. With
/// output_by_slot, a live slot is its own row. Splits may be 0, and their sums are then 0.
struct FinishJob {
  MatmulJob matmul;
  int top_k = 0;
  std::int64_t rows = 0;  ///< Of `out`.
  void* out = nullptr;    ///< [rows, matmul.width], contiguous.
  OutputEncoder encoder;
};

}  // namespace evenmoe::detail
