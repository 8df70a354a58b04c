#pragma once

#include "core/jobs/formats.hpp"

namespace evenmoe::detail::cpu {

void quantize(const QuantizeJob& job, Stream stream);
void dequantize(const DequantizeJob& job, Stream stream);
void relayout(const RelayoutJob& job, Stream stream);

}  // namespace evenmoe::detail::cpu
