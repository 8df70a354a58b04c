#include "cuda/sm90/tensor_maps.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <initializer_list>
#include <utility>

#include "cuda/common/runtime.hpp"
#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail::sm90 {
namespace {

struct MapAxis {
  std::int64_t size;
  std::int64_t stride;
  int box;
};

/// The first axis is contiguous. Boxes of 64 or 128 bytes along it are swizzled.
CUtensorMap encode(const void* data, int element_bytes, std::initializer_list<MapAxis> axes) {
  static const auto encode_tiled = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      gpu::driver_function("cuTensorMapEncodeTiled"));
  std::array<cuuint64_t, 5> sizes{};
  std::array<cuuint64_t, 5> strides{};
  std::array<cuuint32_t, 5> box{};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes.at(rank) = axis.size;
    strides.at(rank) = axis.size == 1 ? 0 : axis.stride * element_bytes;
    box.at(rank++) = axis.box;
  }
  const CUtensorMapDataType wide =
      element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const int line = axes.begin()->box * element_bytes;
  const bool swizzled = line == kLineBytes || line == kLineBytes / 2;
  const CUtensorMapSwizzle swizzle =
      line == kLineBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  CUtensorMap map{};
  const CUresult status = encode_tiled(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : wide, rank,
      const_cast<void*>(data), sizes.data(), strides.data() + 1, box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzled ? swizzle : CU_TENSOR_MAP_SWIZZLE_NONE,
      swizzled ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  gpu::check(status, "cuTensorMapEncodeTiled");
  return map;
}

CUtensorMap packed_map(const MatmulJob& job, const void* data, MapAxis experts, int box_depth) {
  constexpr int kWordBytes = 8;  // A box is at most 256 elements long.
  const packed::Layout& layout = job.weights.encoding.packed;
  const std::int64_t words = layout.tile_size / kWordBytes;
  const int halves = pairing_of(job) == Pairing::kAtoms ? 2 : 1;
  const int high = layout.high / halves;
  experts.stride /= kWordBytes;
  return encode(
      data, kWordBytes,
      {{.size = words, .stride = 1, .box = static_cast<int>(words)},
       {.size = high, .stride = words, .box = kAtomChannels / packed::kRows},
       {.size = halves, .stride = high * words, .box = 1},
       {.size = layout.wide, .stride = layout.high * words, .box = box_depth / packed::kColumns},
       experts});
}

/// Of a stack of matrices with the job's channels, in the standard layout.
CUtensorMap standard_map(const MatmulJob& job, const void* data, DType dtype, MapAxis inner,
                         std::int64_t channel_stride, MapAxis experts) {
  MapAxis outer{.size = job.channels(), .stride = channel_stride, .box = kAtomChannels};
  MapAxis half{.size = 1, .stride = 0, .box = 1};
  if (pairing_of(job) == Pairing::kAtoms) {
    const bool interleaved = job.activation.interleaved;
    half.size = 2;
    half.stride = (interleaved ? 1 : job.width) * channel_stride;
    outer.size = job.width;
    outer.stride *= interleaved ? 2 : 1;
  }
  if (inner.stride != 1) std::swap(inner, outer);
  return encode(data, size_of(dtype), {inner, outer, half, experts});
}

MapAxis experts_of(const MatmulJob& job, WeightSource source, std::int64_t stride,
                   std::int64_t pool_stride) {
  const bool pooled = source == WeightSource::kPool;
  return {.size = pooled ? job.pool.experts : job.weights.experts,
          .stride = pooled ? pool_stride : stride,
          .box = 1};
}

}  // namespace

CUtensorMap weights_map(const MatmulJob& job, WeightSource source, int box_depth) {
  const ExpertWeights& weights = job.weights;
  const MapAxis experts = experts_of(job, source, weights.expert_stride, job.pool.expert_stride);
  if (weights.encoding.fast()) return packed_map(job, job.matrix_of(source, 0), experts, box_depth);
  return standard_map(job, job.matrix_of(source, 0), weights.dtype,
                      {.size = job.depth, .stride = weights.depth_stride, .box = box_depth},
                      weights.channel_stride, experts);
}

CUtensorMap factor_map(const MatmulJob& job, WeightSource source) {
  const LowRankUpdate& update = job.update;
  return standard_map(job, update.factor_of(source, 0), job.output_dtype,
                      {.size = update.rank, .stride = update.rank_stride, .box = kUpdateDepth},
                      update.channel_stride,
                      experts_of(job, source, update.expert_stride, update.pool_expert_stride));
}

CUtensorMap gradient_map(const WeightGradientJob& job) {
  const GradientOutput& out = job.out;
  if (out.short_data() == nullptr) return {};
  const int columns = job.sorted_is_inner ? job.sorted_width : job.gathered.width;
  return encode(out.short_data(), 2,
                {{.size = columns, .stride = 1, .box = kLineElements},
                 {.size = out.expert_elements / columns, .stride = columns, .box = kLineElements},
                 {.size = out.experts, .stride = out.expert_elements, .box = 1}});
}

CUtensorMap ragged_map(const Matrix& matrix, int rows, int columns, int box_rows) {
  // kRaggedEdge steps of this many elements are 2^64 bytes.
  const int bytes = size_of(matrix.dtype);
  const std::int64_t wrap = (std::int64_t{1} << 34) / bytes;
  return encode(matrix.data, bytes,
                {{.size = columns, .stride = 1, .box = kLineBytes / bytes},
                 {.size = kRaggedEdge, .stride = matrix.row_stride, .box = box_rows},
                 {.size = std::int64_t{rows} + 1, .stride = matrix.row_stride, .box = 1},
                 {.size = kRaggedEdge + 1, .stride = wrap - matrix.row_stride, .box = 1}});
}

}  // namespace evenmoe::detail::sm90
