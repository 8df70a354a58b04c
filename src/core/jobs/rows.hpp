// What swiglu() and the shuffles ask of a backend. See forward.hpp.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/formats/encoder.hpp"
#include "core/strided.hpp"
#include "evenmoe/activation.hpp"

namespace evenmoe::detail {

/// out = activation(input * input_scale) for the live rows, stored by the encoder. With grad_out it
/// is the backward pass, which has no scales or fp8: out is the input's gradient, and has zeros in
/// the other rows.
struct SwigluJob {
  Matrix input;  ///< [rows, 2 * width] with a column stride of 1.
  const void* grad_out = nullptr;
  void* out = nullptr;  ///< Contiguous and of the input's type, like grad_out.
  std::int64_t rows = 0;
  int width = 0;
  Matrix row_limit;  ///< One integer, or absent.
  const float* input_scale = nullptr;
  Activation activation;  ///< SiLU, gated and interleaved.
  OutputEncoder encoder;  ///< Without MX scales.

  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t live_rows() const {
    if (row_limit.data == nullptr) return rows;
    // Not std::clamp, whose references would put a kernel's operands in local memory.
    const std::int64_t limit = row_limit.integer_at(0);
    if (limit < 0) return 0;
    return limit < rows ? limit : rows;
  }
};

/// Where a run of rows starts in each order. It ends where the next one starts in the packed one.
struct alignas(8) Run {
  std::int32_t packed;
  std::int32_t rank_major;
};

/// Copies runs of rows. The first runs are the chunks in range, in expert-major order. Then come
/// the gaps that they leave in rank-major order, one before each rank's and one at the end, so the
/// runs cover all rows once in both orders. May be empty, since totals are still wanted.
struct ShuffleJob {
  const std::byte* input = nullptr;
  std::byte* out = nullptr;
  int rows = 0;
  int row_bytes = 0;
  Matrix counts;  ///< [ranks, experts]
  int ranks = 0;
  int experts = 0;
  int first_expert = 0;
  int end_expert = 0;
  bool padded = false;
  bool splits = false;     ///< The input is expert-major.
  bool zero_gaps = false;  ///< Otherwise they are skipped.
  void* totals = nullptr;  ///< Of the counts' type; or null.
  /// Scratch: the prefix sums of count(), from 0 to that of all.
  std::int64_t* sums = nullptr;
  /// Scratch: run_count() of them, and one that starts at the end.
  Run* runs = nullptr;

  [[nodiscard]] EVENMOE_HOST_DEVICE int chunk_count() const {
    return (end_expert - first_expert) * ranks;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int run_count() const { return chunk_count() + ranks + 1; }

  /// Of chunk rank * experts + expert.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t count(int chunk) const {
    return std::clamp<std::int64_t>(
        counts.integer_at(counts.offset(chunk / experts, chunk % experts)), 0, rows);
  }

  /// A chunk's first row in rank-major order, from the sums. `expert` may be one past the last.
  [[nodiscard]] EVENMOE_HOST_DEVICE int position(int rank, int expert) const {
    const std::int64_t* const own = sums + (std::int64_t{rank} * experts);
    if (!padded) return static_cast<int>(std::min<std::int64_t>(own[expert], rows));
    const int share = rows / ranks;
    return (rank * share) + static_cast<int>(std::min<std::int64_t>(own[expert] - own[0], share));
  }

  struct Span {
    int begin;
    int end;
  };

  /// A run's rows in rank-major order, from the sums.
  [[nodiscard]] EVENMOE_HOST_DEVICE Span span(int run) const {
    if (run < chunk_count()) {
      const int rank = run % ranks;
      const int expert = first_expert + (run / ranks);
      return {.begin = position(rank, expert), .end = position(rank, expert + 1)};
    }
    const int rank = run - chunk_count();
    return {.begin = rank == 0 ? 0 : position(rank - 1, end_expert),
            .end = rank == ranks ? rows : position(rank, first_expert)};
  }

  /// Writes one entry of the totals, from the runs.
  EVENMOE_HOST_DEVICE void write_total(int entry) const {
    const int first = entry * ranks;
    const int total = first == chunk_count() ? runs[first].packed
                                             : runs[first + ranks].packed - runs[first].packed;
    if (counts.dtype == DType::kInt64) {
      static_cast<std::int64_t*>(totals)[entry] = total;
    } else {
      static_cast<std::int32_t*>(totals)[entry] = total;
    }
  }

  /// The packed rows that are written, from the runs.
  [[nodiscard]] EVENMOE_HOST_DEVICE int moved_rows() const {
    return zero_gaps ? rows : runs[chunk_count()].packed;
  }

  /// The run that holds a unit of the packed order, where a row has `per_row` units.
  [[nodiscard]] EVENMOE_HOST_DEVICE int run_of(std::int64_t unit, int per_row) const {
    int low = 0;
    for (int high = run_count(); high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool reached = std::int64_t{runs[middle].packed} * per_row <= unit;
      low = reached ? middle : low;
      high = reached ? high : middle;
    }
    return low;
  }
};

}  // namespace evenmoe::detail
