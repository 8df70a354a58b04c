// A row is widened to fp32 a chunk at a time, in L1, and given to the vector code that ends a
// matmul. So the fused and the separate activation are the same arithmetic.
#include <algorithm>
#include <array>

#include "core/math.hpp"
#include "cpu/elements.hpp"
#include "cpu/encoder.hpp"
#include "cpu/kernels.hpp"
#include "cpu/processor.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr int kChunk = 512;  // Outputs.
constexpr std::int64_t kOutputsPerThread = 1 << 14;

using Inputs = std::array<float, std::size_t{2} * kChunk>;
using Outputs = std::array<float, kChunk>;

/// Adding -0 changes nothing, not even a zero's sign.
constexpr Inputs kNoBias = [] {
  Inputs zeros{};
  zeros.fill(-0.0F);
  return zeros;
}();

struct Chunk {
  void* input;
  std::int64_t row;
  int column;  ///< Of the forward pass's output, like the count.
  int count;
};

/// Runs body(each) on every thread, where each(visit) visits that thread's chunks.
template <class Body>
void share_chunks(const SwigluJob& job, std::int64_t rows, Stream stream, const Body& body) {
  const std::int64_t per_row = ceil_div(job.width, kChunk);
  const std::int64_t chunks = rows * per_row;
  run_team(team_size(stream, rows * job.width, kOutputsPerThread), [&](int thread, int team) {
    body([&](const auto& visit) {
      const std::int64_t end = chunks * (thread + 1) / team;
      for (std::int64_t index = chunks * thread / team; index < end; ++index) {
        const std::int64_t row = index / per_row;
        const std::int64_t column = index % per_row * kChunk;
        visit(Chunk{.input = static_cast<std::byte*>(job.input.data) +
                             (job.input.offset(row, 2 * column) * size_of(job.input.dtype)),
                    .row = row,
                    .column = static_cast<int>(column),
                    .count = static_cast<int>(std::min<std::int64_t>(kChunk, job.width - column))});
      }
    });
  });
}

void forward(const SwigluJob& job, Kernel kernel, Stream stream) {
  const DType dtype = job.input.dtype;
  const bool direct = job.encoder.plain() && !is_fp8(dtype);
  const Routines& routines = routines_for(kernel, direct ? dtype : DType::kFloat32);
  const Factors factors{.alpha = job.input_scale == nullptr ? 1 : *job.input_scale};
  share_chunks(job, job.live_rows(), stream, [&](const auto& for_each_chunk) {
    Inputs inputs{};
    Outputs results{};
    RowEncoder encoder(job.encoder, job.out, dtype, job.width);
    for_each_chunk([&](const Chunk& chunk) {
      const StoredMatrix row{.elements = {.data = chunk.input, .column_stride = 1, .dtype = dtype}};
      routines.isa().load_row(row, 0, 0, 2 * chunk.count, inputs.data());
      void* const out = static_cast<std::byte*>(job.out) +
                        (((chunk.row * job.width) + chunk.column) * size_of(dtype));
      routines.finish({.accumulators = inputs.data(),
                       .bias = kNoBias.data(),
                       .output = direct ? out : results.data(),
                       .rows = 1,
                       .width = chunk.count,
                       .activation = job.activation,
                       .factors = factors});
      if (!direct) encoder.store(results.data(), chunk.row, chunk.column, chunk.count);
    });
    encoder.publish();
  });
}

template <class T>
void backward(const SwigluJob& job, const Routines& routines, Stream stream) {
  const std::int64_t rows = job.live_rows();
  T* const out = static_cast<T*>(job.out);
  std::fill(out + (2 * rows * job.width), out + (2 * job.rows * job.width), T{});
  share_chunks(job, rows, stream, [&](const auto& for_each_chunk) {
    Inputs gates_then_ups{};
    Inputs results{};
    Outputs incoming{};
    std::array<float, dot_parts(kChunk)> dots{};
    DownBackwardJob chunk_job{.matmul = {.output = incoming.data()},
                              .activation = job.activation,
                              .pre_activation = gates_then_ups.data(),
                              .grad_pre_activation = results.data(),
                              .dots = dots.data()};
    for_each_chunk([&](const Chunk& chunk) {
      const T* const input = static_cast<const T*>(chunk.input);
      const std::int64_t first = (chunk.row * job.width) + chunk.column;
      const T* const grad_out = static_cast<const T*>(job.grad_out) + first;
      for (std::int64_t index = 0; index < chunk.count; ++index) {
        gates_then_ups[index] = to_float(input[2 * index]);
        gates_then_ups[chunk.count + index] = to_float(input[(2 * index) + 1]);
        incoming[index] = to_float(grad_out[index]);
      }
      chunk_job.matmul.width = chunk.count;
      routines.activation_backward(chunk_job, 0, 1, 1);
      std::transform(results.begin(), results.begin() + (2 * chunk.count), out + (2 * first),
                     [](float value) { return from_float<T>(value); });
    });
  });
}

}  // namespace

void run(const SwigluJob& job, Stream stream) {
  const Kernel kernel = cpu_backend().info().kernels.back();
  if (job.grad_out == nullptr) return forward(job, kernel, stream);
  with_float_type(job.input.dtype, [&]<class T>(T) {
    backward<T>(job, routines_for(kernel, DType::kFloat32), stream);
  });
}

}  // namespace evenmoe::detail::cpu
