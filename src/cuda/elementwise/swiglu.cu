// SwiGLU and its backward pass, as streams. A piece is sixteen bytes of the input, or one pair
// where alignment forbids that. Pieces are numbered across rows, so no lane idles at a row's end,
// and a thread has several in flight. Nothing is shared, and there are no barriers.
#include <cuda_fp8.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/math.hpp"
#include "cuda/common/activation.cuh"
#include "cuda/kernels.hpp"
#include "cuda/quantize/encoder.cuh"

namespace evenmoe::detail::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 4;
constexpr int kBlockPieces = kThreads * kBatch;
constexpr int kVectorBytes = 16;

/// kCount gates, each followed by its up channel.
template <DType kType, int kCount>
struct alignas(kCount == 1 ? size_of(kType) : kVectorBytes) Pairs {
  std::conditional_t<is_fp8(kType), std::uint8_t, Element<kType>> at[2 * kCount];

  [[nodiscard]] __device__ __forceinline__ float widened(int index) const {
    if constexpr (kType == DType::kFloat8E4M3Fnuz) {
      return decode_fp8(at[index], kType);
    } else if constexpr (is_fp8(kType)) {
      constexpr auto kKind = kType == DType::kFloat8E4M3 ? __NV_E4M3 : __NV_E5M2;
      return __half2float(__nv_cvt_fp8_to_halfraw(at[index], kKind));
    } else {
      return static_cast<float>(at[index]);
    }
  }

  static __device__ __forceinline__ Pairs load(const SwigluJob& job, std::int64_t piece) {
    std::int64_t offset = piece * 2 * kCount;
    if (const int width = 2 * job.width; job.input.row_stride != width) {
      offset += offset / width * (job.input.row_stride - width);
    }
    return *reinterpret_cast<const Pairs*>(static_cast<const std::byte*>(job.input.data) +
                                           (offset * size_of(kType)));
  }
};

/// Without kEncodes the encoder is plain, and all that it would track folds away.
template <DType kType, int kCount, bool kEncodes>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(const __grid_constant__ SwigluJob job) {
  using Piece = Pairs<kType, kCount>;
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const Activation& activation = job.activation;
  const std::int64_t pieces = job.live_rows() * (job.width / kCount);
  const float scale = job.input_scale == nullptr ? 1.0F : *job.input_scale;
  OutputEncoder settings = kEncodes ? job.encoder : OutputEncoder{};
  settings.mx_scales = nullptr;
  // To the encoder, each piece is a row.
  Encoder encoder(settings, {.data = job.out, .dtype = kType, .width = kCount});
  for (std::int64_t first = std::int64_t{blockIdx.x} * kBlockPieces; first < pieces;
       first += std::int64_t{gridDim.x} * kBlockPieces) {
    const auto piece_at = [&](int item) { return first + (item * kThreads) + ptx::thread_index(); };
    Piece inputs[kBatch];
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      inputs[item] = Piece::load(job, min(piece_at(item), pieces - 1));
    }
#pragma unroll
    for (int item = 0; item < kBatch; ++item) {
      float values[kCount];
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        const float gate = min_or_nan(inputs[item].widened(2 * index) * scale, activation.limit);
        values[index] = gate * sigmoid(activation.alpha, gate) *
                        up_factor(activation, inputs[item].widened((2 * index) + 1) * scale);
      }
      encoder.store(piece_at(item), 0, values, piece_at(item) < pieces);
    }
  }
  encoder.report();
}

template <DType kType, int kCount>
__global__ void __launch_bounds__(kThreads)
    swiglu_backward_kernel(const __grid_constant__ SwigluJob job) {
  using T = Element<kType>;
  using Piece = Pairs<kType, kCount>;
  ptx::wait_for_predecessor();
  ptx::release_successor();
  Activation activation = job.activation;
  activation.kind = ActivationKind::kSilu;  // So that no other kind is compiled.
  const std::int64_t live = job.live_rows() * (job.width / kCount);
  const std::int64_t first = (std::int64_t{blockIdx.x} * kBlockPieces) + ptx::thread_index();
  Piece inputs[kBatch] = {};
  Vector<T, kCount> incoming[kBatch] = {};
#pragma unroll
  for (int item = 0; item < kBatch; ++item) {
    const std::int64_t piece = first + (item * kThreads);
    if (piece >= live) break;
    inputs[item] = Piece::load(job, piece);
    incoming[item] = static_cast<const Vector<T, kCount>*>(job.grad_out)[piece];
  }
  // The zeros that stand for a dead piece give a gradient of zeros.
#pragma unroll
  for (int item = 0; item < kBatch; ++item) {
    const std::int64_t piece = first + (item * kThreads);
    if (piece >= job.rows * (job.width / kCount)) break;
    float gates[kCount];
    float slopes[kCount];
#pragma unroll
    for (int index = 0; index < kCount; ++index) gates[index] = inputs[item].widened(2 * index);
    differentiate(activation, gates, slopes);
    Piece result;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const float up = inputs[item].widened((2 * index) + 1);
      const auto gradient = static_cast<float>(incoming[item].at[index]);
      result.at[2 * index] = static_cast<T>(gradient * slopes[index] * up_factor(activation, up));
      result.at[(2 * index) + 1] =
          static_cast<T>(fabsf(up) > activation.limit ? 0.0F : gradient * gates[index]);
    }
    static_cast<Piece*>(job.out)[piece] = result;
  }
}

template <DType kType, int kCount>
void launch_pieces(const SwigluJob& job, const Queue& queue) {
  auto blocks = ceil_div<std::int64_t>(job.rows * (job.width / kCount), kBlockPieces);
  if constexpr (!is_fp8(kType)) {
    if (job.grad_out != nullptr) {
      return launch(swiglu_backward_kernel<kType, kCount>,
                    {.grid = dim3(blocks), .threads = kThreads}, queue, job);
    }
  }
  // Every warp reports with atomics on one address, so then a few waves of blocks do all the work.
  if (job.encoder.actual_scale != nullptr || job.encoder.checksum != nullptr) {
    constexpr std::int64_t kBlocksPerSm = 32;
    blocks = std::min(blocks, kBlocksPerSm * queue.sms);
  }
  // Single pairs are slow anyway, and are not worth a second kernel.
  launch(job.encoder.plain() ? swiglu_kernel<kType, kCount, kCount == 1>
                             : swiglu_kernel<kType, kCount, true>,
         {.grid = dim3(blocks), .threads = kThreads}, queue, job);
}

template <DType kType>
void swiglu_as(const SwigluJob& job, const Queue& queue) {
  constexpr int kElements = kVectorBytes / size_of(kType);
  const bool vectors = 2 * job.width % kElements == 0 && job.input.row_stride % kElements == 0 &&
                       is_aligned(job.input.data, kVectorBytes) &&
                       is_aligned(job.out, kVectorBytes) && is_aligned(job.grad_out, kVectorBytes);
  if (vectors) return launch_pieces<kType, kElements / 2>(job, queue);
  launch_pieces<kType, 1>(job, queue);
}

}  // namespace

void run(const SwigluJob& job, const Queue& queue) {
  switch (job.input.dtype) {
    case DType::kFloat8E4M3: return swiglu_as<DType::kFloat8E4M3>(job, queue);
    case DType::kFloat8E5M2: return swiglu_as<DType::kFloat8E5M2>(job, queue);
    case DType::kFloat8E4M3Fnuz: return swiglu_as<DType::kFloat8E4M3Fnuz>(job, queue);
    default: with_float_type(job.input.dtype, [&]<DType kType>() { swiglu_as<kType>(job, queue); });
  }
}

}  // namespace evenmoe::detail::gpu
