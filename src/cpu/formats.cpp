#include "cpu/formats.hpp"

#include "evenmoe/error.hpp"

namespace evenmoe::detail::cpu {

void quantize(const QuantizeJob& /*job*/, Stream /*stream*/) {
  throw Error(ErrorCode::kUnavailable, "quantize is not built yet");
}
void dequantize(const DequantizeJob& /*job*/, Stream /*stream*/) {
  throw Error(ErrorCode::kUnavailable, "dequantize is not built yet");
}
void relayout(const RelayoutJob& /*job*/, Stream /*stream*/) {
  throw Error(ErrorCode::kUnavailable, "relayout is not built yet");
}

}  // namespace evenmoe::detail::cpu
