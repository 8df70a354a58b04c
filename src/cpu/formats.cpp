#include "cpu/formats.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "core/formats/conversions.hpp"
#include "cpu/elements.hpp"
#include "cpu/groups.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

using conversions::kRun;
using conversions::Patches;
using conversions::Place;
using conversions::Run;

constexpr std::int64_t kValuesPerThread = 1 << 14;
constexpr int kSpan = 32 * kRun;  // Enough columns to repay the divisions that find a patch.

struct Patch {
  Place first;
  std::int64_t end_row;
  int end_column;

  template <class Body>
  void each_run(const Body& body) const {
    for (Place place = first; place.row < end_row; ++place.row) {
      for (place.column = first.column; place.column < end_column; place.column += kRun)
        body(place);
    }
  }
};

template <class Body>
void each_patch(const StoredStack& stack, int height, int width, Stream stream, const Body& body) {
  const Patches patches(stack, height, width);
  const int threads =
      team_size(stream, stack.experts * stack.rows * stack.columns, kValuesPerThread);
  parallel_for(threads, patches.count(), [&](std::int64_t index) {
    const Place first = patches.place(index);
    body(Patch{.first = first,
               .end_row = std::min(first.row + height, stack.rows),
               .end_column = std::min(first.column + width, static_cast<int>(stack.columns))});
  });
}

template <class Body>
void each_run(const StoredStack& stack, Stream stream, const Body& body) {
  each_patch(stack, 1, kSpan, stream, [&](const Patch& patch) { patch.each_run(body); });
}

Run load_run(const StoredStack& from, Place place) {
  switch (from.first.elements.dtype) {
    case DType::kBFloat16: return conversions::load_run<DType::kBFloat16>(from, place);
    case DType::kFloat16: return conversions::load_run<DType::kFloat16>(from, place);
    default: return conversions::load_run<DType::kFloat32>(from, place);
  }
}

std::uint32_t amax_of(const StoredStack& from, const Patch& patch) {
  std::uint32_t amax = 0;
  patch.each_run([&](Place place) { amax = std::max(amax, load_run(from, place).amax()); });
  return amax;
}

// Without the instruction, each fmaf of Fp8Scale::divide() is a call. Both clones round alike.
// The choice between them is made while loading, before ThreadSanitizer is ready for it.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
[[gnu::target_clones("fma", "default"), gnu::flatten]]
#endif
void store_patch(const QuantizeJob& job, const Patch& patch, Fp8Scale scale) {
  patch.each_run([&](Place place) {
    conversions::store_fp8(job.to, place, load_run(job.from, place), scale);
  });
}

void quantize_blocks(const QuantizeJob& job, int height, Stream stream) {
  StoredStack used = job.from;
  if (job.layout.max_groups > 0)
    used.rows = std::min<std::int64_t>(used.rows, end_row(live_groups(job.layout)));
  each_patch(used, height, kFp8Block, stream, [&](const Patch& patch) {
    const Fp8Scale scale = conversions::fp8_scale(job, amax_of(job.from, patch));
    conversions::store_fp8_scale(job.to, patch.first, scale);
    store_patch(job, patch, scale);
  });
}

void quantize_matrices(const QuantizeJob& job, Stream stream) {
  std::fill_n(static_cast<std::uint32_t*>(job.scratch), job.from.experts, 0);
  each_patch(job.from, 1, kSpan, stream, [&](const Patch& patch) {
    const std::uint32_t amax = amax_of(job.from, patch);
    const std::atomic_ref shared(conversions::shared_amax(job, patch.first.expert));
    std::uint32_t seen = shared.load();
    while (seen < amax && !shared.compare_exchange_weak(seen, amax)) {
    }
  });
  each_patch(job.from, 1, kSpan, stream, [&](const Patch& patch) {
    const Fp8Scale scale =
        conversions::fp8_scale(job, conversions::shared_amax(job, patch.first.expert));
    if (conversions::leads_scale(job.to, patch.first))
      conversions::store_fp8_scale(job.to, patch.first, scale);
    store_patch(job, patch, scale);
  });
}

/// A table spares fp4 codes a branch that no processor could predict.
float element_of(const StoredMatrix& matrix, std::int64_t row, int column) {
  static constexpr auto kFp4 = [] {
    std::array<float, 16> values{};
    for (std::uint32_t code = 0; code < values.size(); ++code) values[code] = decode_fp4(code);
    return values;
  }();
  return matrix.encoding.format == Format::kMxfp4 ? kFp4[matrix.fp4_code(row, column)]
                                                  : matrix.element(row, column);
}

}  // namespace

void quantize(const QuantizeJob& job, Stream stream) {
  switch (job.to.first.encoding.format) {
    case Format::kFp8: return quantize_matrices(job, stream);
    case Format::kFp8Block: return quantize_blocks(job, kFp8Block, stream);
    case Format::kFp8Row: return quantize_blocks(job, 1, stream);
    default:
      each_run(job.from, stream,
               [&](Place place) { conversions::store_mx(job, place, load_run(job.from, place)); });
  }
}

void dequantize(const DequantizeJob& job, Stream stream) {
  with_float_type(job.to.first.elements.dtype, [&]<class T>(T) {
    each_run(job.from, stream, [&](Place place) {
      const StoredMatrix from = job.from.expert(place.expert);
      const float scale = from.scale(place.row, place.column);
      T* to = conversions::elements_at<T>(job.to, place);
      const std::int64_t stride = job.to.first.elements.column_stride;
      const int length = conversions::length_of(job.from, place);
      for (int i = 0; i < length; ++i)
        to[i * stride] = from_float<T>(element_of(from, place.row, place.column + i) * scale);
    });
  });
}

void relayout(const RelayoutJob& job, Stream stream) {
  if (job.from.first.encoding.fast())
    return each_run(job.to, stream, [&](Place place) { conversions::unpack_run(job, place); });
  const StoredStack padded = conversions::padded(job.to);
  each_patch(padded, 1, static_cast<int>(padded.columns), stream, [&](const Patch& row) {
    conversions::store_top(job, row.first);
    row.each_run([&](Place place) { conversions::pack_run(job, place); });
  });
}

}  // namespace evenmoe::detail::cpu
