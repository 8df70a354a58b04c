#pragma once

#include <cstdint>

#include "core/formats/encoder.hpp"

namespace evenmoe::detail::cpu {

/// One thread's stores into a contiguous output, by an OutputEncoder's rules.
class RowEncoder {
 public:
  RowEncoder(const OutputEncoder& encoder, void* output, DType dtype, std::int64_t width);

  /// Overwrites `values`. An MX block must come in one call.
  void store(float* values, std::int64_t row, int column, int count);

  /// Adds what this thread has stored to the actual scale and the checksum.
  void publish() const;

 private:
  void scale_blocks(float* values, std::int64_t row, int column, int count) const;

  OutputEncoder encoder_;
  void* output_;
  DType dtype_;
  std::int64_t width_;
  std::uint32_t largest_bits_ = 0;
  std::uint32_t checksum_ = 0;
  bool stored_ = false;
};

}  // namespace evenmoe::detail::cpu
