#include "cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "core/formats/conversions.hpp"
#include "cpu/elements.hpp"
#include "cpu/groups.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

using conversions::Coord;
using conversions::kSegment;
using conversions::Segment;
using conversions::Tiling;

constexpr std::int64_t kValuesPerThread = 1 << 14;
constexpr int kSpan = 32 * kSegment;  // Enough columns to repay the divisions that find a tile.

struct Region {
  Coord first;
  std::int64_t end_row;
  int end_column;

  template <class Body>
  void each_segment(const Body& body) const {
    for (Coord coord = first; coord.row < end_row; ++coord.row) {
      for (coord.column = first.column; coord.column < end_column; coord.column += kSegment)
        body(coord);
    }
  }
};

template <class Body>
void each_tile(const StoredStack& stack, int height, int width, Stream stream, const Body& body) {
  const Tiling tiling(stack, height, width);
  const int threads =
      team_size(stream, stack.experts * stack.rows * stack.columns, kValuesPerThread);
  parallel_for(threads, tiling.count(), [&](std::int64_t index) {
    const Coord first = tiling.origin(index);
    body(Region{.first = first,
                .end_row = std::min(first.row + height, stack.rows),
                .end_column = std::min(first.column + width, static_cast<int>(stack.columns))});
  });
}

template <class Body>
void each_segment(const StoredStack& stack, Stream stream, const Body& body) {
  each_tile(stack, 1, kSpan, stream, [&](const Region& tile) { tile.each_segment(body); });
}

Segment load_segment(const StoredStack& from, Coord coord) {
  switch (from.first.elements.dtype) {
    case DType::kBFloat16: return conversions::load_segment<DType::kBFloat16>(from, coord);
    case DType::kFloat16: return conversions::load_segment<DType::kFloat16>(from, coord);
    default: return conversions::load_segment<DType::kFloat32>(from, coord);
  }
}

std::uint32_t amax_of(const StoredStack& from, const Region& tile) {
  std::uint32_t amax = 0;
  tile.each_segment([&](Coord coord) { amax = std::max(amax, load_segment(from, coord).amax()); });
  return amax;
}

// Without the instruction, each fmaf of Fp8Scale::divide() is a call. Both clones round alike.
// The choice between them is made while loading, before ThreadSanitizer is ready for it.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
[[gnu::target_clones("fma", "default"), gnu::flatten]]
#endif
void store_tile(const QuantizeJob& job, const Region& tile, Fp8Scale scale) {
  tile.each_segment([&](Coord coord) {
    conversions::store_scaled(job.to, coord, load_segment(job.from, coord), scale);
  });
}

void quantize_blocks(const QuantizeJob& job, MatrixShape block, Stream stream) {
  StoredStack used = job.from;
  if (job.layout.max_groups > 0)
    used.rows = std::min<std::int64_t>(used.rows, end_row(live_groups(job.layout)));
  const auto width = static_cast<int>(block.columns == kWholeAxis ? used.columns : block.columns);
  each_tile(used, static_cast<int>(block.rows), width, stream, [&](const Region& tile) {
    const Fp8Scale scale = conversions::scale_for(job, amax_of(job.from, tile));
    conversions::store_scale(job.to, tile.first, scale);
    store_tile(job, tile, scale);
  });
}

void quantize_matrices(const QuantizeJob& job, Stream stream) {
  std::fill_n(static_cast<std::uint32_t*>(job.scratch), job.from.experts, 0);
  each_tile(job.from, 1, kSpan, stream, [&](const Region& tile) {
    const std::uint32_t amax = amax_of(job.from, tile);
    const std::atomic_ref shared(conversions::shared_amax(job, tile.first.expert));
    std::uint32_t seen = shared.load();
    while (seen < amax && !shared.compare_exchange_weak(seen, amax)) {
    }
  });
  each_tile(job.from, 1, kSpan, stream, [&](const Region& tile) {
    const Fp8Scale scale =
        conversions::scale_for(job, conversions::shared_amax(job, tile.first.expert));
    if (conversions::leads_scale(job.to, tile.first))
      conversions::store_scale(job.to, tile.first, scale);
    store_tile(job, tile, scale);
  });
}

/// Decodes narrow elements by table, which spares them branches that no processor could predict.
class ElementReader {
 public:
  explicit ElementReader(const StoredMatrix& like) : narrow_(size_of(like.elements.dtype) == 1) {
    const DType dtype = like.elements.dtype;
    for (std::uint32_t code = 0; narrow_ && code < table_.size(); ++code) {
      if (like.encoding.is_fp4()) {
        table_[code] = decode_fp4(code % 16);
      } else {
        table_[code] = is_fp8(dtype) ? decode_fp8(code, dtype)
                                     : static_cast<float>(static_cast<std::int8_t>(code));
      }
    }
  }

  float operator()(const StoredMatrix& matrix, std::int64_t row, int column) const {
    if (matrix.encoding.is_fp4()) return table_[matrix.fp4_code(row, column)];
    return narrow_ ? table_[matrix.bytes()[matrix.elements.offset(row, column)]]
                   : matrix.element(row, column);
  }

 private:
  bool narrow_;
  std::array<float, 256> table_{};
};

}  // namespace

void run(const QuantizeJob& job, Stream stream) {
  const FormatTraits& traits = traits_of(job.to.first.encoding.format);
  if (traits.one_scale_a_matrix()) return quantize_matrices(job, stream);
  if (!traits.is_mx()) return quantize_blocks(job, traits.block, stream);
  each_segment(job.from, stream, [&](Coord coord) {
    conversions::store_mx(job, coord, load_segment(job.from, coord));
  });
}

void run(const DequantizeJob& job, Stream stream) {
  const ElementReader element_of(job.from.first);
  with_float_type(job.to.first.elements.dtype, [&]<class T>(T) {
    each_segment(job.from, stream, [&](Coord coord) {
      const StoredMatrix from = job.from.expert(coord.expert);
      const float scale = from.scale(coord.row, coord.column);
      T* to = conversions::elements_at<T>(job.to, coord);
      const std::int64_t stride = job.to.first.elements.column_stride;
      const int length = conversions::length_of(job.from, coord);
      for (int i = 0; i < length; ++i)
        to[i * stride] = from_float<T>(element_of(from, coord.row, coord.column + i) * scale);
    });
  });
}

void run(const RelayoutJob& job, Stream stream) {
  if (job.from.first.encoding.fast())
    return each_segment(job.to, stream,
                        [&](Coord coord) { conversions::unpack_segment(job, coord); });
  const StoredStack padded = conversions::padded(job.to);
  each_tile(padded, 1, static_cast<int>(padded.columns), stream, [&](const Region& row) {
    conversions::store_max_scale(job, row.first);
    row.each_segment([&](Coord coord) { conversions::pack_segment(job, coord); });
  });
}

}  // namespace evenmoe::detail::cpu
