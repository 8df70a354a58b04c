#include "cuda/kernels.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail::gpu {

void quantize(const QuantizeJob& /*job*/, const Queue& /*queue*/) {
  throw Error(ErrorCode::kUnavailable, "quantize is not built yet");
}
void dequantize(const DequantizeJob& /*job*/, const Queue& /*queue*/) {
  throw Error(ErrorCode::kUnavailable, "dequantize is not built yet");
}
void relayout(const RelayoutJob& /*job*/, const Queue& /*queue*/) {
  throw Error(ErrorCode::kUnavailable, "relayout is not built yet");
}

}  // namespace evenmoe::detail::gpu
