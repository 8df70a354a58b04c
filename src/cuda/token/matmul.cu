// A projection of the layer for one token at a time, each on its share of the SMs. With a single
// row there is nothing to sort or to share, and all that counts is that memory never rests. So the
// layer is two launches: each quantises its own input, and the second sums the picks. If they are
// given a plain router, every block of both picks the experts for itself.
//
// Layout. A block takes a run of tiles (tiles.hpp), and keeps their input in shared memory.
// Teams of warps split the tiles' chunks evenly, across the ends of tiles, so all SMs pull however
// few the channels. A warp leaves a sum for each tile that it touches, and a thread for each
// channel adds those in order.
//
// Warps. Each streams its chunks through a ring of its own, and lane s knows tile s. The last one,
// which stages the least input, also routes.
//
// Barriers. The block meets once it has routed, once its input is staged, twice more if it rounds
// that, and twice in the epilogue. In fp16 it meets once more, to see whether a sum overflowed.
//
// Overlap, from sm_90. The first projection releases the second shortly before it asks for its last
// weights, and the second fills its rings before it waits.
#include <cuda/std/bit>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/common/recompute.cuh"
#include "cuda/common/runtime.hpp"
#include "cuda/families.hpp"
#include "cuda/kernels.hpp"
#include "cuda/quantize/fp8_rows.cuh"
#include "cuda/routing/top_k.cuh"
#include "cuda/token/product.cuh"

namespace evenmoe::detail::token {
namespace {

// A build has the hopper_token family exactly if it has sm_90a code, which a Hopper GPU then runs.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr TokenLimits kLimits = kHopperLimits;
#else
constexpr TokenLimits kLimits = kPortableLimits;
#endif
constexpr int kRingChunks = kLimits.ring_chunks;

struct TokenArguments {
  MatmulJob job;
  TokenTiling tiling;
  RouteJob route;  ///< If the kernel routes.
};

template <DType kType>
struct KernelArguments {
  TokenArguments common;
  gpu::FusedRecompute<kType> recompute;
};

/// How the input is quantised is fixed here, since one more register would spill. So is whether it
/// routes, since even code that is skipped delays the first copies.
template <DType kType, Operands kOperands, ScaleFormat kScales, bool kRounds, bool kRoutes>
class TokenBlock {
 public:
  __device__ TokenBlock(const TokenArguments& arguments, std::byte* memory)
      : job_(arguments.job),
        tiling_(arguments.tiling),
        route_(arguments.route),
        ring_(memory + (ptx::warp_index() * kRingChunks * kTile.chunk_bytes)),
        input_(reinterpret_cast<std::uint16_t*>(memory + tiling_.ring_bytes(kRingChunks))),
        sums_(reinterpret_cast<float*>(input_ + tiling_.inputs())),
        input_scales_(sums_ + tiling_.sums()) {
    const int first = static_cast<int>(blockIdx.y) * tiling_.in_block;
    const int count = min(tiling_.in_block, tiling_.count - first);
    const int tile = first + ptx::lane_index();
    const int item = tile >> (tiling_.halves - 1);
    const int in_half = item / job_.picks.top_k * kTile.channels;
    const int half_channels = job_.channels() >> (tiling_.halves - 1);
    tile_.pick = item % job_.picks.top_k;
    tile_.channel = in_half + ((tile & (tiling_.halves - 1)) * half_channels);
    tile_.channels = ptx::lane_index() < count ? min(half_channels - in_half, kTile.channels) : 0;

    const int team = tiling_.team;
    run_ = ceil_div(count * tiling_.chunks, kTokenWarps) * team;
    const int member = ptx::warp_index() & (team - 1);
    const int begin = (ptx::warp_index() / team * run_) + member;
    next_ = {.tile = begin / tiling_.chunks,
             .chunk = begin % tiling_.chunks,
             .left = min(run_ - member, (count * tiling_.chunks) - begin)};
    const int zeros = tiling_.sums() + (kRounds ? tiling_.inputs() / kFp8Block : 0);
    for (int at = ptx::thread_index(); at < zeros; at += kTokenThreads) sums_[at] = 0;
  }

  /// Returns this thread's sum of the picks, as stored; or 0.
  __device__ __forceinline__ float run() {
    const bool second = job_.follows_matmul;
    // The first has waited for whatever wrote the ids and weights.
    if (second) ptx::forget_cached_reads();
    if (!second) ptx::wait_for_predecessor();
    const Matrix& ids = job_.picks.ids;
    std::int64_t id = kRoutes ? 0 : ids.integer_at(ids.offset(blockIdx.x, tile_.pick));
    if (routes()) choose_experts();
    if (!second) stage_input(1);
    if constexpr (kRoutes) {
      __syncthreads();
      id = picks()[tile_.pick].expert;
    }
    expert_ = id >= 0 && id < job_.weights.experts ? static_cast<int>(id) : -1;
    const StoredMatrix matrix = job_.stored_weights(WeightSource::kParameters, max(expert_, 0));
    source_ = {
        .weights = static_cast<const std::byte*>(matrix.elements.data) +
                   Product::offset_of(job_, tile_.channel),
        .scales = scales_of(matrix),
        .extent = {.channels = expert_ < 0 ? 0 : tile_.channels,
                   .input_start = tiling_.input_rows == 1 ? 0 : tile_.pick * tiling_.padded_depth}};
    // Behind the copies, these loads would hold the block up until all rings are full.
    const bool has_channels =
        ptx::warp_index() * ptx::kWarpSize < tiling_.in_block * kTile.channels;
    const Channel channel = has_channels ? own_channel() : Channel{};
    const Cursor first = next_;
#pragma unroll 1
    for (int stage = 0; stage < kRingChunks; ++stage) copy(stage);
    if (second && routes()) weigh_experts();
    channels()[ptx::thread_index()] = {.value = kHoldsAll ? 0 : channel.value,
                                       .weight = kHoldsAll ? 0 : channel.weight,
                                       .factor = kHoldsFactor ? 0 : channel.factor,
                                       .sums = channel.sums,
                                       .tile = channel.tile};
    if (second) {
      ptx::wait_for_predecessor();
      ptx::release_successor();
      stage_input(__ballot_sync(ptx::kAllLanes, expert_ >= 0));
      if constexpr (!is_packed(kOperands)) prefetch();
    }
    if constexpr (kOperands == Operands::kFp8) quantize_input();
    __syncthreads();
    if constexpr (kRounds) round_input();
    multiply(first);
    if constexpr (kHoldsAll) channels()[ptx::thread_index()].value = channel.value;
    if constexpr (kHoldsAll) channels()[ptx::thread_index()].weight = channel.weight;
    if constexpr (kHoldsFactor) channels()[ptx::thread_index()].factor = channel.factor;
    __syncthreads();
    return finish();
  }

 private:
  using Product = std::conditional_t<is_packed(kOperands), PackedProduct<kType, kOperands>,
                                     LineProduct<kType, kOperands>>;
  using Factor = ChannelFactor<kOperands, kType>;
  using T = gpu::Element<kType>;
  static constexpr TokenTile kTile = Product::kTile;
  /// A launch, and any routing, take about as long as a warp needs for so many chunks.
  static constexpr int kChunksToLaunch = kRoutes ? 8 : 4;
  /// 4-bit products leave registers for a Channel's loads, which nothing then waits for.
  static constexpr bool kHoldsFactor = is_packed(kOperands) && !kRounds;
  static constexpr bool kHoldsAll = kHoldsFactor && kType == DType::kBFloat16;
  static constexpr int kPieceValues = kPieceBytes / sizeof(T);

  struct Cursor {
    int tile;
    int chunk;
    int left;  ///< Of the team's run.

    __device__ void advance(const TokenTiling& tiling) {
      left -= tiling.team;
      chunk += tiling.team;
      if (chunk < tiling.chunks) return;
      chunk -= tiling.chunks;
      ++tile;
    }
  };

  /// Each thread's. Registers would spill all of it, and a reload would delay the end.
  static __device__ Channel* channels() {
    __shared__ Channel each[kTokenThreads];
    return each;
  }

  static __device__ bool routes() { return kRoutes && ptx::warp_index() == kTokenWarps - 1; }

  static __device__ RoutedPick* picks() {
    __shared__ RoutedPick each[kMaxTokenPicks];
    return each;
  }

  __device__ __forceinline__ void choose_experts() const {
    const int expert = gpu::choose_experts(route_, blockIdx.x);
    if (ptx::lane_index() < route_.top_k) picks()[ptx::lane_index()].expert = expert;
  }

  /// Only the second projection needs them, at its end.
  __device__ __forceinline__ void weigh_experts() const {
    const bool has_pick = ptx::lane_index() < route_.top_k;
    const int expert = has_pick ? picks()[ptx::lane_index()].expert : 0;
    const float weight = gpu::weigh_experts(route_, gpu::Scores(route_, blockIdx.x), expert);
    if (has_pick) picks()[ptx::lane_index()].weight = weight;
    if (blockIdx.y == 0) gpu::store_picks(route_, blockIdx.x, expert, weight);
  }

  template <class Value>
  static __device__ Value of_tile(int tile, Value value) {
    using Bits = std::conditional_t<sizeof(Value) == 8, std::uint64_t, std::uint32_t>;
    return cuda::std::bit_cast<Value>(
        __shfl_sync(ptx::kAllLanes, cuda::std::bit_cast<Bits>(value), tile));
  }

  [[nodiscard]] __device__ const void* scales_of(const StoredMatrix& matrix) const {
    if (!Product::kScaled) return nullptr;
    if (kOperands == Operands::kScaledFp8) return matrix.scale_at(tile_.channel, 0);
    return has_channel_scales(job_) ? &kUnitScale : matrix.fp32_scale(tile_.channel, 0);
  }

  [[nodiscard]] __device__ __forceinline__ TileSource source_of(int tile) const {
    return {.weights = of_tile(tile, source_.weights),
            .scales = Product::kScaled ? of_tile(tile, source_.scales) : nullptr,
            .extent = of_tile(tile, source_.extent)};
  }

  __device__ __forceinline__ void copy(int stage) {
    if (next_.left > 0) {
      Product::copy(job_, source_of(next_.tile), next_.chunk, ring_ + (stage * kTile.chunk_bytes));
      next_.advance(tiling_);
    }
    ptx::commit_copies();
    // Before any block ends, or the next kernel's blocks would pair up on its SM.
    const bool nears_end = next_.left <= max(kChunksToLaunch * tiling_.team, run_ / 3);
    if (!job_.follows_matmul && nears_end && ptx::thread_index() == 0) ptx::release_successor();
  }

  /// The chunk that follows the ring's, so that memory works while the input is prepared. 4-bit
  /// weights gain nothing, as expanding them takes longer.
  __device__ __forceinline__ void prefetch() const {
    if (next_.left > 0) Product::prefetch(job_, source_of(next_.tile), next_.chunk);
  }

  /// Bit r of `live` says whether row r exists. What does not becomes zeros.
  __device__ __forceinline__ void stage_input(unsigned live) const {
    constexpr int kBatch = 4;
    const int row_pieces = tiling_.padded_depth / kPieceValues;
    const int pieces = tiling_.input_rows * row_pieces;
    const T* rows = static_cast<const T*>(job_.input.data) +
                    job_.input.offset(std::int64_t{blockIdx.x} * tiling_.input_rows, 0);
#pragma unroll 1
    for (int first = ptx::thread_index(); first < pieces; first += kBatch * kTokenThreads) {
      uint4 bits[kBatch] = {};
#pragma unroll
      for (int iteration = 0; iteration < kBatch; ++iteration) {
        const int piece = first + (iteration * kTokenThreads);
        if (piece >= pieces) continue;
        const int row = tiling_.input_rows == 1 ? 0 : piece / row_pieces;
        const int column = (piece - (row * row_pieces)) * kPieceValues;
        if ((live >> row & 1U) != 0 && column < job_.depth)
          bits[iteration] =
              __ldcg(reinterpret_cast<const uint4*>(rows + job_.input.offset(row, column)));
      }
#pragma unroll
      for (int iteration = 0; iteration < kBatch; ++iteration) {
        const int piece = first + (iteration * kTokenThreads);
        if (piece < pieces) reinterpret_cast<uint4*>(input_)[piece] = bits[iteration];
      }
    }
  }

  /// Replaces the pieces that this thread has staged by their codes' values. It comes after the
  /// first copies, which hide it.
  __device__ __forceinline__ void quantize_input() const {
    using Piece = gpu::Vector<T, kPieceValues>;
    const int pieces = tiling_.inputs() / kPieceValues;
#pragma unroll 1
    for (int piece = ptx::thread_index(); piece - ptx::lane_index() < pieces;
         piece += kTokenThreads) {
      const Piece stored = piece < pieces ? reinterpret_cast<const Piece*>(input_)[piece] : Piece{};
      float values[kPieceValues];
#pragma unroll
      for (int at = 0; at < kPieceValues; ++at) values[at] = static_cast<float>(stored.at[at]);
      const auto codes = gpu::quantize_chunk(values, kScales);
      if (piece >= pieces) continue;
      const auto wide = [&](int pair) { return widen<Product::kInputType>(codes.pairs.at[pair]); };
      reinterpret_cast<uint4*>(input_)[piece] = {wide(0), wide(1), wide(2), wide(3)};
      input_scales_[piece * kPieceValues / kFp8Block] = codes.scale;
    }
  }

  /// Leaves the staged rows as QuantizeJob::rounded would. Half a warp holds a block of 128.
  __device__ __forceinline__ void round_input() const {
    using Piece = gpu::Vector<T, kPieceValues>;
    const int pieces = tiling_.inputs() / kPieceValues;
    const int span = (is_packed(kOperands) ? tiling_.padded_depth : kFp8Block) / kPieceValues;
    auto* const staged = reinterpret_cast<Piece*>(input_);
    auto* const peaks = reinterpret_cast<std::uint32_t*>(input_scales_);
#pragma unroll 1
    for (int piece = ptx::thread_index(); piece < pieces; piece += kTokenThreads) {
      const Piece stored = staged[piece];
      float amax = 0;
#pragma unroll
      for (const T value : stored.at) amax = gpu::max_or_nan(amax, fabsf(value));
      // Magnitudes order as their bits, with NaN above all.
      const unsigned peak = __reduce_max_sync(0xFFFFU << (ptx::lane_index() & 16), bits_of(amax));
      if (ptx::lane_index() % 16 == 0) atomicMax(&peaks[piece / span], peak);
    }
    __syncthreads();
#pragma unroll 1
    for (int piece = ptx::thread_index(); piece < pieces; piece += kTokenThreads) {
      const Fp8Scale scale(from_bits(peaks[piece / span]), largest_element(DType::kFloat8E4M3),
                           job_.scale_format);
      Piece stored = staged[piece];
#pragma unroll
      for (int at = 0; at < kPieceValues; at += 2) {
        const float values[] = {stored.at[at], stored.at[at + 1]};
        const float2 rounded = gpu::quantize_chunk(values, scale).values(0);
        stored.at[at] = rounded.x;
        stored.at[at + 1] = rounded.y;
      }
      staged[piece] = stored;
    }
    __syncthreads();
  }

  /// Warp w's sums for tile s lie at place s * team + w, which no other pair has.
  __device__ __forceinline__ void multiply(Cursor at) {
    const int lane = ptx::lane_index();
    const int warp = ptx::warp_index();
    float sums[kTile.channels / 8] = {};
#pragma unroll 1
    for (int stage = 0; at.left > 0; stage = (stage + 1) % kRingChunks) {
      const int start =
          of_tile(at.tile, source_.extent).input_start + (at.chunk * kTile.chunk_depth);
      ptx::wait_for_copies<kRingChunks - 1>();
      __syncwarp();
      Product::multiply(job_, sums, ring_ + (stage * kTile.chunk_bytes), input_ + start,
                        kOperands == Operands::kFp8 ? input_scales_[start / kFp8Block] : 1);
      __syncwarp();
      copy(stage);
      float* const place =
          sums_ + (((at.tile * tiling_.team) + warp) * kTile.channels) + (lane / 4);
      at.advance(tiling_);
      if (at.chunk >= tiling_.team && at.left > 0) continue;
#pragma unroll
      for (int index = 0; index < kTile.channels / 8; ++index) {
        if (lane % 4 == 0) place[8 * index] = sums[index];
        sums[index] = 0;
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Channel own_channel() const {
    const int tile = ptx::thread_index() / kTile.channels;
    const int in_tile = ptx::thread_index() % kTile.channels;
    const int expert = of_tile(tile, expert_);
    const TilePlace own = of_tile(tile, tile_);
    const int index = own.channel + in_tile;
    Channel channel{.tile = own};
    if (expert < 0 || in_tile >= own.channels) return channel;
    const int stride = tiling_.team * kTile.channels;
    const int first_sum = ((tile + (tile * tiling_.chunks / run_)) * stride) + in_tile;
    const int end_sum = (tile + ceil_div((tile + 1) * tiling_.chunks, run_)) * stride;
    channel.sums = first_sum | (end_sum << 16);
    if (job_.bias.data != nullptr) channel.value = gpu::load_bits(job_.bias, expert, index);
    if (!kRoutes && job_.picks.combines)
      channel.weight = gpu::load_bits(job_.picks.weights, blockIdx.x, own.pick);
    channel.factor = Factor::load(job_, WeightSource::kParameters, expert, index);
    return channel;
  }

  /// Rounds where the other kernels do: once after each projection, and once after the sum.
  __device__ __forceinline__ float finish() const {
    Channel* const results = channels();
    const int thread = ptx::thread_index();
    const Channel channel = results[thread];
    const int tile = thread / kTile.channels;
    const TilePlace own = channel.tile;
    const int index = own.channel + (thread % kTile.channels);
    float value = 0;
#pragma unroll 4
    for (unsigned at = channel.sums & 0xFFFFU; at < channel.sums >> 16; at += kTile.channels)
      value += sums_[at];
    value =
        fmaf(value, Factor::value(channel.factor), gpu::to_float(channel.value, job_.bias.dtype));
    results[thread].value = bits_of(value);
    __syncthreads();

    const Picks& picks = job_.picks;
    if (picks.combines) {
      if (thread % kTile.channels >= own.channels || own.pick != 0) return 0;
      float sum = 0;
      for (int pick = 0; pick < picks.top_k; ++pick) {
        const Channel& result = results[thread + (pick * kTile.channels)];
        const float weight = kRoutes ? this->picks()[pick].weight
                                     : gpu::to_float(result.weight, picks.weights.dtype);
        sum = fmaf(weight, static_cast<float>(static_cast<T>(from_bits(result.value))), sum);
      }
      static_cast<T*>(picks.out.data)[picks.out.offset(blockIdx.x, index)] = sum;
      return static_cast<T>(sum);
    }
    const Activation& activation = job_.activation;
    const bool alternate = activation.gated && activation.interleaved;
    if (channel.sums == 0 || (alternate ? thread % 2 : tile % tiling_.halves) != 0) return 0;
    float values[] = {value};
    gpu::activate(activation, values);
    if (activation.gated) {
      const float ups[] = {from_bits(results[thread + (alternate ? 1 : kTile.channels)].value)};
      gpu::multiply_by_ups(activation, values, ups);
    }
    const std::int64_t slot = (std::int64_t{blockIdx.x} * picks.top_k) + own.pick;
    static_cast<T*>(job_.output)[(slot * job_.width) + (index / (alternate ? 2 : 1))] = values[0];
    return 0;
  }

  const MatmulJob& job_;
  const TokenTiling& tiling_;
  const RouteJob& route_;
  std::byte* ring_;
  std::uint16_t* input_;
  float* sums_;
  float* input_scales_;
  int run_;  ///< A team's chunks.
  Cursor next_;
  // Of this lane's tile.
  TilePlace tile_{};
  int expert_ = -1;
  TileSource source_{};
};

template <DType kType, Operands kOperands, bool kRoutes,
          ScaleFormat kScales = ScaleFormat::kFloat32, bool kRounds = false>
__global__ void __launch_bounds__(kTokenThreads, kLimits.resident)
    token_kernel(const __grid_constant__ KernelArguments<kType> all) {
  const auto& [arguments, recompute] = all;
  extern __shared__ __align__(128) std::byte memory[];
  const float sum =
      TokenBlock<kType, kOperands, kScales, kRounds, kRoutes>(arguments, memory).run();
  if constexpr (kType == DType::kFloat16) {
    // In this order, since nothing has brought those arguments into the cache.
    if (gpu::RecomputingBlock::all(is_finite(sum)) || recompute.tokens == 0) return;
    constexpr int kChannels = token_tile(kOperands).channels;
    static_assert(sizeof(gpu::RecomputeScratch) <= kTokenWarps * token_tile(kOperands).chunk_bytes);
    const int columns = arguments.tiling.in_block / recompute.top_k * kChannels;
    const int begin = static_cast<int>(blockIdx.y) * columns;
    gpu::recompute_columns(recompute, blockIdx.x, begin, min(begin + columns, arguments.job.width),
                           *reinterpret_cast<gpu::RecomputeScratch*>(memory));
  }
}

template <DType kType, Operands kOperands, bool kRoutes>
auto kernel_for(const MatmulJob& job) {
  if constexpr (kOperands == Operands::kFp8) {
    if (job.scale_format == ScaleFormat::kUe8m0)
      return token_kernel<kType, kOperands, kRoutes, ScaleFormat::kUe8m0>;
  }
  if constexpr (takes_rounded_rows(kOperands) && !kRoutes) {
    if (job.picks.quantizes)
      return token_kernel<kType, kOperands, false, ScaleFormat::kFloat32, true>;
  }
  // No job for this kernel has interleaved rows.
  constexpr Operands kCompiled = is_interleaved(kOperands) ? Operands::kPlain : kOperands;
  return token_kernel<kType, kCompiled, kRoutes>;
}

}  // namespace

void matmul(const MatmulJob& job, Kernel /*kernel*/, const gpu::Queue& queue) {
  const int tokens = job.max_rows / job.picks.top_k;
  const TokenTiling tiling(job, std::max(queue.sms / tokens, 1));
  // SMs get equal shares of the bandwidth, so two blocks on one would end last. Over
  // half of the shared memory keeps the first projection's apart, and leaves room for the second's.
  const int over_half = (queue.device->shared_bytes / 2) - kStaticSharedBytes;
  const int bytes =
      std::max(tiling.shared_bytes(limits_of(*queue.device)), job.follows_matmul ? 0 : over_half);
  const RouteJob* const route = job.picks.route;
  const bool routes = route != nullptr;
  with_operands(job, [&]<DType kType, Operands kOperands>() {
    constexpr bool kMayRoute = kType == DType::kBFloat16;
    gpu::launch(routes ? kernel_for<kType, kOperands, kMayRoute>(job)
                       : kernel_for<kType, kOperands, false>(job),
                {.grid = dim3(tokens, ceil_div(tiling.count, tiling.in_block)),
                 .threads = kTokenThreads,
                 .shared_bytes = static_cast<std::size_t>(bytes)},
                queue,
                KernelArguments<kType>{
                    .common = {.job = job, .tiling = tiling, .route = routes ? *route : RouteJob{}},
                    .recompute = gpu::fused_part<kType>(job.picks.recompute)});
  });
  gpu::recompute_unless_fused(job.picks.recompute, queue);
}

}  // namespace evenmoe::detail::token
