#include "cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <span>

#include "core/formats/repacking.hpp"
#include "cpu/elements.hpp"
#include "cpu/groups.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

using conversions::Coord;
using conversions::kSegment;
using conversions::load_any_segment;
using conversions::Segment;
using conversions::Tiling;

constexpr std::int64_t kValuesPerThread = 1 << 14;
constexpr int kSpan = 32 * kSegment;  // Enough columns to repay the divisions that find a tile.

struct Region {
  Coord first;
  std::int64_t end_row;
  int end_column;

  [[nodiscard]] Region transposed() const {
    return {.first = {.expert = first.expert,
                      .row = first.column,
                      .column = static_cast<int>(first.row)},
            .end_row = end_column,
            .end_column = static_cast<int>(end_row)};
  }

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

std::uint32_t amax_of(const StoredStack& from, const Region& tile) {
  std::uint32_t amax = 0;
  tile.each_segment(
      [&](Coord coord) { amax = std::max(amax, load_any_segment(from, coord).amax()); });
  return amax;
}

std::uint64_t fingerprint_of(const StoredStack& from, const Region& tile) {
  using Words = std::array<std::uint64_t, kSegment / 2>;
  std::uint64_t sum = 0;
  std::uint32_t place = 0;
  tile.each_segment([&](Coord coord) {
    for (const std::uint64_t word : std::bit_cast<Words>(load_any_segment(from, coord).values))
      sum += fingerprint_term(word, place++);
  });
  return sum;
}

// Without the instruction, each fmaf of Fp8Scale::divide() is a call. Both clones round alike.
// The choice between them is made while loading, before ThreadSanitizer is ready for it.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
[[gnu::target_clones("fma", "default"), gnu::flatten]]
#endif
void store_tile(const QuantizeJob& job, const Region& tile, Fp8Scale scale) {
  tile.each_segment([&](Coord coord) {
    conversions::store_scaled(job.to, coord, load_any_segment(job.from, coord), scale);
  });
}

void store_block(const QuantizeJob& job, const Region& block, Fp8Scale scale) {
  conversions::store_scale(job.to, block.first, scale);
  store_tile(job, block, scale);
}

void quantize_blocks(const QuantizeJob& job, MatrixShape block, Stream stream) {
  const auto width =
      static_cast<int>(block.columns == kWholeAxis ? job.from.columns : block.columns);
  each_tile(job.from, static_cast<int>(block.rows), width, stream, [&](const Region& tile) {
    store_block(job, tile, conversions::scale_for(job, amax_of(job.from, tile)));
  });
}

/// The blocks of Format::kFp8Row that share a scale, with all that a layer may ask of them.
/// `group` gives a static scale.
template <class T>
void quantize_row_block(const QuantizeJob& job, const Region& block, const Group* group) {
  const std::int64_t row = block.first.row;
  const std::int64_t source = job.source_of(row);
  const Region from{.first = {.row = source, .column = block.first.column},
                    .end_row = source + 1,
                    .end_column = block.end_column};
  const Fp8Scale scale = group != nullptr ? job.static_scale(*group)
                                          : conversions::scale_for(job, amax_of(job.from, from));
  const bool keeps_codes = job.to.first.elements.data != nullptr;
  block.each_segment([&](Coord coord) {
    Segment segment = load_any_segment(job.from, {.row = source, .column = coord.column});
    if (group != nullptr) {
      for (float& value : segment.values) value = scale.saturate(value);
    }
    if (keeps_codes && coord.column % kFp8Block == 0)
      conversions::store_scale(job.to, coord, scale);
    if (keeps_codes) conversions::store_scaled(job.to, coord, segment, scale);
    for (int i = 0; job.rounded != nullptr && i < conversions::length_of(job.to, coord); ++i) {
      constexpr DType kCode = DType::kFloat8E4M3;
      const float code = decode_fp8(encode_fp8(scale.divide(segment.values[i]), kCode), kCode);
      static_cast<T*>(job.rounded)[(row * job.to.columns) + coord.column + i] =
          from_float<T>(code * scale.value());
    }
  });
}

void quantize_rows(QuantizeJob job, Stream stream) {
  const std::span groups =
      job.layout.max_groups > 0 ? live_groups(job.layout) : std::span<const Group>();
  const bool is_static = job.static_scales.data != nullptr;
  if (job.layout.max_groups > 0) job.to.rows = std::min<std::int64_t>(job.to.rows, end_row(groups));
  if (!is_static && !job.whole_rows && job.rounded == nullptr && job.slots_per_input == 0) {
    job.from.rows = job.to.rows;
    return quantize_blocks(job, traits_of(Format::kFp8Row).block, stream);
  }
  with_float_type(job.from.first.elements.dtype, [&]<class T>(T) {
    const int width = job.whole_rows ? static_cast<int>(job.to.columns) : kFp8Block;
    each_tile(job.to, 1, width, stream, [&](const Region& block) {
      const Group* group =
          is_static ? job.layout.group_of(static_cast<int>(block.first.row)) : nullptr;
      if (!is_static || group != nullptr) quantize_row_block<T>(job, block, group);
    });
  });
}

void measure_matrices(const QuantizeJob& job, Stream stream) {
  std::fill_n(static_cast<std::uint32_t*>(job.scratch), job.from.experts, 0);
  each_tile(job.from, 1, kSpan, stream, [&](const Region& tile) {
    const std::uint32_t amax = amax_of(job.from, tile);
    const std::atomic_ref shared(conversions::shared_amax(job, tile.first.expert));
    std::uint32_t seen = shared.load();
    while (seen < amax && !shared.compare_exchange_weak(seen, amax)) {
    }
  });
}

void quantize_matrices(const QuantizeJob& job, Stream stream) {
  measure_matrices(job, stream);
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
      if (like.encoding.is_4bit()) {
        table_[code] = like.encoding.traits.int4 ? static_cast<float>(code) : decode_fp4(code % 16);
      } else {
        table_[code] = is_fp8(dtype) ? decode_fp8(code, dtype)
                                     : static_cast<float>(static_cast<std::int8_t>(code));
      }
    }
  }

  /// With int4's zero point still in it.
  float operator()(const StoredMatrix& matrix, std::int64_t row, int column) const {
    if (matrix.encoding.is_4bit()) return table_[matrix.nibble(row, column)];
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
  if (traits.format == Format::kFp8Row) return quantize_rows(job, stream);
  if (traits.extra == Extra::kZeros) {
    return each_tile(job.from, 1, static_cast<int>(traits.block.columns), stream,
                     [&](const Region& group) { conversions::store_int4_group(job, group.first); });
  }
  if (traits.extra == Extra::kGlobalScales) {
    measure_matrices(job, stream);
    return each_segment(job.from, stream,
                        [&](Coord coord) { conversions::store_nvfp4(job, coord); });
  }
  if (!traits.is_mx()) return quantize_blocks(job, traits.block, stream);
  each_segment(job.from, stream, [&](Coord coord) {
    conversions::store_mx(job, coord, load_any_segment(job.from, coord));
  });
}

void run(const RefreshJob& job, Stream stream) {
  const StoredStack& from = job.copy.from;
  const QuantizeJob second = job.second_copy();
  const Tiling tiling(from, kFp8Block, kFp8Block);
  each_tile(from, kFp8Block, kFp8Block, stream, [&](const Region& tile) {
    // Another thread's call may be refreshing the same copies.
    const std::atomic_ref known(job.fingerprints[tiling.index_of(tile.first)]);
    const std::uint64_t fingerprint = fingerprint_of(from, tile);
    if (known.load() == fingerprint) return;
    const Fp8Scale scale = conversions::scale_for(job.copy, amax_of(from, tile));
    store_block(job.copy, tile, scale);
    if (job.transposes()) store_block(second, tile.transposed(), scale);
    known.store(fingerprint);
  });
}

void run(const DequantizeJob& job, Stream stream) {
  const ElementReader element_of(job.from.first);
  with_float_type(job.to.first.elements.dtype, [&]<class T>(T) {
    each_segment(job.from, stream, [&](Coord coord) {
      const StoredMatrix from = job.from.expert(coord.expert);
      T* to = conversions::elements_at<T>(job.to, coord);
      const std::int64_t stride = job.to.first.elements.column_stride;
      const int length = conversions::length_of(job.from, coord);
      const auto zero =
          static_cast<float>(from.encoding.traits.int4 ? from.zero(coord.row, coord.column) : 0);
      float scale = 0;
      for (int i = 0; i < length; ++i) {
        if (i % kSmallestBlock == 0) scale = from.scale(coord.row, coord.column + i);
        to[i * stride] =
            from_float<T>((element_of(from, coord.row, coord.column + i) - zero) * scale);
      }
    });
  });
}

void run(const RelayoutJob& job, Stream stream) {
  if (job.from.first.encoding.fast())
    return each_segment(job.to, stream,
                        [&](Coord coord) { conversions::unpack_segment(job, coord); });
  const StoredStack padded = conversions::padded(job.to);
  each_tile(padded, 1, static_cast<int>(padded.columns), stream, [&](const Region& row) {
    conversions::store_row_entry(job, row.first);
    row.each_segment([&](Coord coord) { conversions::pack_segment(job, coord); });
  });
}

}  // namespace evenmoe::detail::cpu
