#include "cuda/sm90/tensor_maps.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <initializer_list>
#include <utility>

#include "cuda/runtime.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {
namespace {

constexpr std::int64_t kElementBytes = 2;

struct MapAxis {
  std::int64_t size;
  std::int64_t stride;
  int box;
};

/// The first axis is contiguous.
CUtensorMap encode(const void* data, std::initializer_list<MapAxis> axes) {
  static const auto encode_tiled = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      gpu::driver_function("cuTensorMapEncodeTiled"));
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 4> box{};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes.at(rank) = axis.size;
    strides.at(rank) = axis.size == 1 ? 0 : axis.stride * kElementBytes;
    box.at(rank++) = axis.box;
  }
  CUtensorMap map{};
  const CUresult status =
      encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data),
                   sizes.data(), strides.data() + 1, box.data(), steps.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  gpu::check(status, "cuTensorMapEncodeTiled");
  return map;
}

}  // namespace

CUtensorMap weights_map(const MatmulJob& job, WeightSource source) {
  const ExpertWeights& weights = job.weights;
  MapAxis inner{.size = job.depth, .stride = weights.depth_stride, .box = kLineElements};
  MapAxis outer{.size = job.channels(), .stride = weights.channel_stride, .box = kPanelChannels};
  MapAxis half{.size = 1, .stride = 0, .box = 1};
  if (pairing_of(job) == Pairing::kPanels) {
    const bool interleaved = job.activation.interleaved;
    half.size = 2;
    half.stride = (interleaved ? 1 : job.width) * weights.channel_stride;
    outer.size = job.width;
    outer.stride *= interleaved ? 2 : 1;
  }
  if (is_transposed(weights)) std::swap(inner, outer);
  const bool pooled = source == WeightSource::kPool;
  const MapAxis experts{.size = pooled ? job.pool.experts : weights.experts,
                        .stride = pooled ? job.pool.expert_stride : weights.expert_stride,
                        .box = 1};
  return encode(job.matrix_of(source, 0), {inner, outer, half, experts});
}

CUtensorMap gradient_map(const void* data, int experts, int rows, int columns) {
  return encode(data, {{.size = columns, .stride = 1, .box = kLineElements},
                       {.size = rows, .stride = columns, .box = kLineElements},
                       {.size = experts, .stride = std::int64_t{rows} * columns, .box = 1}});
}

CUtensorMap ragged_map(const Matrix& matrix, int rows, int columns, int box_rows) {
  // kRaggedEdge steps of this many elements are 2^64 bytes.
  constexpr std::int64_t kWrap = (std::int64_t{1} << 34) / kElementBytes;
  return encode(matrix.data,
                {{.size = columns, .stride = 1, .box = kLineElements},
                 {.size = kRaggedEdge, .stride = matrix.row_stride, .box = box_rows},
                 {.size = std::int64_t{rows} + 1, .stride = matrix.row_stride, .box = 1},
                 {.size = kRaggedEdge + 1, .stride = kWrap - matrix.row_stride, .box = 1}});
}

}  // namespace evenmoe::detail::sm90
