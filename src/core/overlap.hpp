// How a product runs beside a transfer between ranks, on the same stream.
//
// The transfer is queued first. It waits for all earlier work, and only then lets the product
// start, on the SMs that it leaves free. So the product waits for nothing at its start, and for the
// transfer at its end. The transfer never waits for the product, so both finish however few SMs
// there are.
#pragma once

#include <cstdint>

namespace evenmoe::detail {

/// Only with KernelFamily::overlaps.
struct Overlap {
  bool with_transfer = false;
  /// If not null, the transfer brings the product's rows and replicas, and counts here the leading
  /// rows that have both. The count ends at kAllRows, even if a peer is lost.
  const std::int32_t* arrived_rows = nullptr;

  static constexpr std::int32_t kAllRows = INT32_MAX;
};

/// A run of a product's output columns.
struct Columns {
  int begin = 0;
  int end = INT32_MAX;

  /// For a matmul, a run starts at a multiple of this, which every tile divides.
  static constexpr int kUnit = 256;
};

}  // namespace evenmoe::detail
