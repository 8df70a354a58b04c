// A parameter's gradient for any type, stride and width: a matmul whose depth is a group's rows. A
// block takes one tile of one group. Both operands lie in its stages a row to a line, and ldmatrix
// transposes them. Warps and barriers are those of matmul.cuh.
#include <cstddef>
#include <cstdint>

#include "cuda/kernels.hpp"
#include "cuda/sm80/general/loader.cuh"
#include "cuda/sm80/general/warp_mma.cuh"

namespace evenmoe::detail::portable {
namespace {

struct Factor {
  RowSource source;
  bool vectorized;
};

/// The factors by the output's axes.
struct GradientArguments {
  Layout layout;
  Factor outer;
  Factor inner;
  GradientOutput out;
};

template <class C, int kColumns, class Lines>
__device__ __forceinline__ void load_lines(Lines& lines, const Factor& factor, const Layout& layout,
                                           int first_row, int rows, int first_column) {
  const Matrix& matrix = factor.source.matrix;
  for_each_chunk<C, C::kTile.k, kColumns, true>([&](int line, int column) {
    const int source = factor.source.row_of(layout, first_row + min(line, rows - 1));
    copy_chunk(
        &lines[line][column],
        {.source = static_cast<const typename C::Element*>(matrix.data),
         .offset = matrix.offset(source, first_column + column),
         .stride = matrix.column_stride,
         .count = line < rows && source >= 0 ? factor.source.width - first_column - column : 0},
        factor.vectorized);
  });
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 2)
    gradient_kernel(const __grid_constant__ GradientArguments arguments) {
  extern __shared__ __align__(mma::kCoreMatrixBytes) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  ptx::release_successor();
  ptx::wait_for_predecessor();
  const Layout& layout = arguments.layout;
  const Group group = layout.groups[blockIdx.y];
  if (group.rows == 0 || group.source != arguments.out.source) return;
  const int width = arguments.inner.source.width;
  const int first_line = ptx::block_index() / ceil_div(width, C::kTile.n) * C::kTile.m;
  const int first_column = ptx::block_index() % ceil_div(width, C::kTile.n) * C::kTile.n;
  const int lines = min(C::kTile.m, arguments.outer.source.width - first_line);

  multiply_tile(shared, lines, group.rows, [&](Stage<C>& stage, int done) {
    const int row = group.first_row + done;
    load_lines<C, C::kTile.m>(stage.rows, arguments.outer, layout, row, group.rows - done,
                              first_line);
    load_lines<C, C::kTile.n>(stage.weights, arguments.inner, layout, row, group.rows - done,
                              first_column);
  });

  static_assert(C::kThreads == C::kTile.n, "a thread stores a column");
  const GradientOutput& out = arguments.out;
  const int column = first_column + ptx::thread_index();
  for (int line = 0; line < lines && column < width; ++line) {
    const std::int64_t at = (group.weight_index * out.expert_elements) +
                            (std::int64_t{first_line + line} * width) + column;
    const float sum = shared.accumulators[line][ptx::thread_index()];
    gpu::store_float(out.data, out.dtype, at,
                     out.accumulate ? sum + static_cast<const float*>(out.data)[at] : sum);
  }
}

}  // namespace

template <DType kType>
void weight_gradient(const WeightGradientJob& job, const gpu::Queue& queue) {
  using C = Config<kType, mma::Layout::kNT, kManyRows>;
  const auto factor = [](const RowSource& source) {
    return Factor{.source = source, .vectorized = is_vectorizable(source.matrix)};
  };
  const Factor gathered = factor(job.gathered);
  const Factor sorted = factor({.matrix = job.sorted, .width = job.sorted_width});
  const int tiles =
      ceil_div(job.gathered.width, C::kTile.m) * ceil_div(job.sorted_width, C::kTile.n);
  gpu::launch(gradient_kernel<C>,
              {.grid = dim3(tiles, job.layout.max_groups),
               .threads = C::kThreads,
               .shared_bytes = sizeof(Shared<C>)},
              queue,
              GradientArguments{.layout = job.layout,
                                .outer = job.sorted_is_inner ? gathered : sorted,
                                .inner = job.sorted_is_inner ? sorted : gathered,
                                .out = job.out});
}

template void weight_gradient<DType::kFloat32>(const WeightGradientJob&, const gpu::Queue&);
template void weight_gradient<DType::kFloat16>(const WeightGradientJob&, const gpu::Queue&);
template void weight_gradient<DType::kBFloat16>(const WeightGradientJob&, const gpu::Queue&);

}  // namespace evenmoe::detail::portable
