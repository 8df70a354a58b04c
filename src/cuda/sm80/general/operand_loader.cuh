// Brings one operand of the general kernel into shared memory, by the Path that its OperandTile
// names. What lies past the rows, the channels or the depth becomes zero, whatever its bytes and
// its scale.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm80/general/loader.cuh"
#include "cuda/sm80/general/widen.cuh"

namespace evenmoe::detail::portable {

/// The part of an operand that one step takes.
struct Window {
  Span lines;
  Span along;
  const int* gathered = nullptr;  ///< If not null, the lines' indices.

  [[nodiscard]] __device__ int line(int place) const {
    return gathered != nullptr ? gathered[place] : lines.index(place);
  }
  /// How many elements of a line exist from a place on.
  [[nodiscard]] __device__ int remaining(int line, int place) const {
    return lines.remaining(line) > 0 ? along.remaining(place) : 0;
  }
};

/// Only weights have 4 bits, or have their lines along the stored columns.
template <class C, bool kWeights>
class OperandLoader {
  using Element = typename C::Element;

 public:
  /// `swapped`: a line is a column of the matrix; never on a staged path with Scaling::kElements.
  __device__ OperandLoader(const OperandTile& operand, const StoredMatrix& matrix,
                           std::byte* memory, bool swapped)
      : operand_(operand), matrix_(matrix), memory_(memory), swapped_(swapped) {}

  /// Starts a step's copies.
  __device__ __forceinline__ void fetch(int stage, const Window& window) const {
    if (operand_.path == Path::kDirect) {
      fetch_lines(staged<Element>(stage), pitch(), 1, window);
    } else if (operand_.path == Path::kBytes) {
      const int packing = is_4bit() ? 2 : 1;
      fetch_lines(staged<std::uint8_t>(stage), operand_.length / packing, packing, window);
    } else if (kWeights && operand_.path == Path::kPackedTiles) {
      fetch_packed(staged<std::uint8_t>(stage), window);
    }
  }

  /// The lines of a step whose copies have landed. Unless the path is direct this writes them,
  /// over those of the step before, and a block barrier must follow.
  [[nodiscard]] __device__ __forceinline__ const Element* lines(int stage,
                                                                const Window& window) const {
    if (operand_.path == Path::kDirect) return staged<Element>(stage);
    if (operand_.path == Path::kBytes) {
      widen_bytes(staged<std::uint8_t>(stage), window);
    } else if (kWeights && operand_.path == Path::kPackedTiles) {
      widen_packed(staged<std::uint8_t>(stage), window);
    } else {
      widen_elements(window);
    }
    return widened(0, 0);
  }

 private:
  static constexpr int kTileChunks = kMxTileBytes / kChunkBytes;
  static constexpr int kStagedChunks = kStagedPackedTileBytes / kChunkBytes;

  [[nodiscard]] __device__ bool is_4bit() const { return kWeights && matrix_.encoding.is_4bit(); }
  [[nodiscard]] __device__ bool scales_elements() const {
    return operand_.scaling == Scaling::kElements ||
           (kWeights && operand_.scaling == Scaling::kBoth);
  }
  [[nodiscard]] __device__ bool is_int4() const { return kWeights && matrix_.encoding.traits.int4; }
  /// What the element at a position is multiplied by, if any are.
  [[nodiscard]] __device__ float scale_at(int row, int column) const {
    const float scale = matrix_.block_scale(row, column);
    const bool global =
        kWeights && matrix_.encoding.traits.nvfp4 && operand_.scaling == Scaling::kElements;
    return global ? scale * *matrix_.global_scale(row) : scale;
  }
  [[nodiscard]] __device__ int pitch() const { return operand_.length + C::kChunk; }

  template <class T>
  [[nodiscard]] __device__ T* staged(int stage) const {
    return reinterpret_cast<T*>(memory_ + operand_.first_stage + (stage * operand_.stage_bytes));
  }
  [[nodiscard]] __device__ Element* widened(int line, int place) const {
    return reinterpret_cast<Element*>(memory_ + operand_.widened) + (line * pitch()) + place;
  }

  /// Calls visit(line, place) for this thread's segments of the tile. Lengths are powers of two.
  template <class Visit>
  __device__ __forceinline__ void for_each_segment(int length, Visit visit) const {
    const int shift = __ffs(operand_.length) - 1;
#pragma unroll 1
    for (int at = ptx::thread_index() * length; at < operand_.lines << shift;
         at += C::kThreads * length) {
      visit(at >> shift, at & (operand_.length - 1));
    }
  }

  /// A T holds `packing` elements: 1 or 2.
  template <class T>
  __device__ __forceinline__ void fetch_lines(T* to, int to_pitch, int packing,
                                              const Window& window) const {
    const Matrix& elements = matrix_.elements;
    const std::int64_t line_stride = swapped_ ? elements.column_stride : elements.row_stride;
    const std::int64_t stride = swapped_ ? elements.row_stride : elements.column_stride;
    const int shift = packing - 1;
    for_each_segment(packing * kChunkBytes / int{sizeof(T)}, [&](int line, int place) {
      copy_chunk(to + (line * to_pitch) + (place >> shift),
                 {.source = static_cast<const T*>(elements.data),
                  .offset = (window.line(line) * line_stride) +
                            ((window.along.index(place) >> shift) * stride),
                  .stride = stride,
                  .count = (window.remaining(line, place) + shift) >> shift},
                 operand_.vectorized);
    });
  }

  __device__ __forceinline__ void widen_bytes(const std::uint8_t* from,
                                              const Window& window) const {
    const ByteDecoder decode(matrix_.elements.dtype);
    for_each_segment(kSegment, [&](int line, int place) {
      float scale = 1;
      int zero = 0;
      if (scales_elements() && window.remaining(line, place) > 0) {
        scale = scale_at(window.line(line), window.along.index(place));
        if (is_int4()) zero = matrix_.zero(window.line(line), window.along.index(place));
      }
      const int at = (line * operand_.length) + place;
      if (is_int4()) {
        widen_int4<C>(widened(line, place), from + (at / 2), scale, zero);
      } else if (is_4bit()) {
        widen_fp4<C>(widened(line, place), from + (at / 2), scale);
      } else {
        decode.widen<C>(widened(line, place), from + at, scale);
      }
    });
  }

  __device__ __forceinline__ void widen_elements(const Window& window) const {
    for_each_segment(1, [&](int line, int place) {
      float value = 0;
      if (window.remaining(line, place) > 0) {
        const int row = swapped_ ? window.along.index(place) : window.line(line);
        const int column = swapped_ ? window.line(line) : window.along.index(place);
        value = matrix_.element(row, column);
        if (scales_elements()) value *= scale_at(row, column);
      }
      *widened(line, place) = static_cast<Element>(value);
    });
  }

  /// A stage holds its packed tiles down the lines, and then along them.
  [[nodiscard]] __device__ int tile_line(int tile) const {
    return tile * packed::kRows & (operand_.lines - 1);
  }
  [[nodiscard]] __device__ int tile_place(int tile) const {
    return (tile * packed::kRows >> (__ffs(operand_.lines) - 1)) * packed::kColumns;
  }

  /// Packed tiles past the matrix are left as they were: any bits expand to finite values.
  __device__ __forceinline__ void fetch_packed(std::uint8_t* to, const Window& window) const {
    const packed::Layout& layout = matrix_.encoding.packed;
#pragma unroll 1
    for (int at = ptx::thread_index(); at < operand_.stage_bytes / kChunkBytes; at += C::kThreads) {
      const int line = tile_line(at / kStagedChunks);
      const int place = tile_place(at / kStagedChunks);
      if (window.remaining(line, place) <= 0) continue;
      const int row = window.line(line);
      const int chunk = at % kStagedChunks;
      if (!matrix_.encoding.traits.mx && chunk * kChunkBytes >= packed::kElementBytes) continue;
      const std::int64_t offset =
          chunk < kTileChunks ? layout.tile(row, window.along.index(place)) + (chunk * kChunkBytes)
                              : layout.row_entry(row) + ((chunk - kTileChunks) * kChunkBytes);
      ptx::copy_async(ptx::shared_address(to + (at * kChunkBytes)), matrix_.bytes() + offset,
                      kChunkBytes);
    }
  }

  /// A thread takes a chunk: two rows' share of two blocks. A step of one block skips the other.
  __device__ __forceinline__ void widen_packed(const std::uint8_t* from,
                                               const Window& window) const {
    constexpr int kChunks = packed::kElementBytes / kChunkBytes;
    const int skipped = window.along.index(0) % packed::kColumns;
    const int pair = ptx::thread_index() % kChunks / 4;
    const int lane = ptx::thread_index() % 4;
#pragma unroll 1
    for (int tile = ptx::thread_index() / kChunks;
         tile * kStagedPackedTileBytes < operand_.stage_bytes; tile += C::kThreads / kChunks) {
      const std::uint8_t* const bytes = from + (tile * kStagedPackedTileBytes);
      const auto words = *reinterpret_cast<const gpu::Vector<std::uint32_t, 4>*>(
          bytes + packed::chunk_offset(pair, lane));
      const auto scales = *reinterpret_cast<const gpu::Vector<std::uint8_t, 4>*>(
          bytes + packed::kElementBytes + (4 * pair));
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int row = pair + (word % 2 * packed::kPairs);
        const int line = tile_line(tile) + row;
        const int place = tile_place(tile) + (word / 2 * kMxBlock) - skipped;
        if (place < 0 || place >= operand_.length) continue;
        WordTerms terms{.int4 = is_int4()};
        if (window.remaining(line, place) > 0 && matrix_.encoding.traits.mx) {
          terms.lower = terms.upper =
              decode_mx_scale(scales.at[word] - packed::scale_offset(bytes[kMxTileBytes + row]));
        } else if (window.remaining(line, place) > 0) {
          const int column = window.along.index(place);
          terms.lower = scale_at(window.line(line), column);
          terms.upper =
              is_int4() ? terms.lower : scale_at(window.line(line), column + kSmallestBlock);
          terms.zero = matrix_.zero(window.line(line), column);
        }
        widen_word<C>(widened(line, place + (2 * lane)), words.at[word], terms);
      }
    }
  }

  const OperandTile& operand_;
  StoredMatrix matrix_;
  std::byte* memory_;
  bool swapped_;
};

}  // namespace evenmoe::detail::portable
