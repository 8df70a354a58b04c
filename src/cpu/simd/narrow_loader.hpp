// Stages narrow operands as fp32 words, scales included, for the kernels of the wide types. An MX
// scale multiplies exactly, and an fp32 one rounds as an accumulator does.
#pragma once

#include <algorithm>

#include "cpu/routines.hpp"
#include "cpu/simd/loader.hpp"
#include "cpu/simd/narrow.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Isa>
class NarrowLoader {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using V = Vector<Isa>;
  using Panel = Loader<Widened<Isa, float>>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kMicroPanelWidth = Isa::kVectors * kLanes;
  static constexpr int kCodesInWord = 8;
  /// The columns of MXFP4 that fill a vector.
  static constexpr int kPackedDepth = kLanes * kCodesInWord;

 public:
  [[gnu::flatten, gnu::noinline]] static void decode(const StoredBlock& block, float* values,
                                                     int pitch) {
    const Encoding& encoding = block.matrix->encoding;
    if (block.column % kMxBlock != 0 || (encoding.fast() && !encoding.traits.mx)) {
      decode_singly(block, values, pitch);
    } else if (encoding.fast()) {
      decode_packed(block, values, pitch);
    } else if (encoding.is_4bit() && !encoding.traits.mx) {
      decode_nibbles(block, values, pitch);
    } else {
      with_narrow_type<Isa>(block.matrix->elements.dtype, [&]<class Elements>(Elements) {
        decode_blocks<Elements>(block, values, pitch);
      });
    }
    if (!encoding.traits.rounds_values) return;
    if (block.product == DType::kBFloat16) round_to<BFloat16>(block, values, pitch);
    if (block.product == DType::kFloat16) round_to<Float16>(block, values, pitch);
  }

  [[gnu::flatten]] static void panel(const StoredBlock& block, bool rows_are_depth, float* panel) {
    if (rows_are_depth) return copy_steps(block, panel);
    const StoredMatrix& matrix = *block.matrix;
    const bool packed = matrix.encoding.format == Format::kMxfp4 && !matrix.encoding.fast();
    for (int n = 0; n < round_up(block.rows, kMicroPanelWidth); n += kLanes) {
      int k = 0;
      for (; packed && n + kLanes <= block.rows && k + kPackedDepth <= block.columns;
           k += kPackedDepth) {
        transpose_packed(matrix, block.row + n, block.column + k, Panel::word(panel, n, k));
      }
      if (k == block.columns) continue;
      transpose_values(block.part(n, kLanes, k, kPanelSteps), Panel::word(panel, n, k));
    }
  }

 private:
  /// Room for kLanes decoded rows of a panel, whichever way it lies.
  struct alignas(kCacheLine) DecodedRows {
    std::array<float, std::size_t{kLanes} * kPanelSteps> values;

    /// Rows that the block lacks are zeros.
    explicit DecodedRows(const StoredBlock& block) {
      decode(block, values.data(), kPanelSteps);
      std::fill(values.begin() + (block.rows * kPanelSteps), values.end(), 0.0F);
    }

    [[nodiscard]] Floats at(int row, int column) const {
      return V::load(&values[(row * kPanelSteps) + column]);
    }
  };

  template <class Elements>
  static void store_block(const std::uint8_t* from, typename Elements::Scale scale, float* to) {
#pragma GCC unroll 4
    for (int k = 0; k < kMxBlock; k += 2 * kLanes) {
      const auto [low, high] = Elements::pair(from + (k * Elements::kBits / 8), scale);
      V::store(Elements::in_order(low) * Elements::kFactor, to + k);
      V::store(Elements::in_order(high) * Elements::kFactor, to + k + kLanes);
    }
  }

  template <class Elements>
  static void decode_blocks(const StoredBlock block, float* values, int pitch) {
    constexpr int kPerByte = 8 / Elements::kBits;
    const Matrix elements = block.matrix->elements;
    const Scales<Isa> scales(block.matrix->encoding);
    for (int row = block.row; row < block.row + block.rows; ++row, values += pitch) {
      const std::uint8_t* first = static_cast<const std::uint8_t*>(elements.data) +
                                  elements.offset(row, block.column / kPerByte);
      const std::uint8_t* row_scales = scales.row(row);
      const auto scale = [&](int k) {
        return Elements::scale(scales, row_scales + scales.offset(block.column + k));
      };
      int k = 0;
      for (; elements.column_stride == 1 && k + kMxBlock <= block.columns; k += kMxBlock) {
        store_block<Elements>(first + (k / kPerByte), scale(k), values + k);
      }
      for (; k < block.columns; k += kMxBlock) {
        const auto copy = padded_block<Elements>(first + (k / kPerByte * elements.column_stride),
                                                 elements.column_stride, block.columns - k);
        store_block<Elements>(copy.data(), scale(k), values + k);
      }
    }
  }

  /// int4 and NVFP4, in the standard layout.
  static void decode_nibbles(const StoredBlock block, float* values, int pitch) {
    using Ints = decltype(Floats{} < Floats{});
    const StoredMatrix& matrix = *block.matrix;
    const bool int4 = matrix.encoding.traits.int4;
    for (int row = block.row; row < block.row + block.rows; ++row, values += pitch) {
      const std::uint8_t* first = matrix.bytes() + matrix.elements.offset(row, block.column / 2);
      for (int k = 0; k < block.columns; k += kMxBlock) {
        PaddedBlock<Fp4<Isa>> bytes;
        if (k + kMxBlock <= block.columns) {
          std::memcpy(bytes.data(), first + (k / 2), bytes.size());
        } else {
          bytes = padded_block<Fp4<Isa>>(first + (k / 2), 1, block.columns - k);
        }
        const int column = block.column + k;
        const float lower = matrix.scale(row, column);
        const bool one_scale = int4 || k + kSmallestBlock >= block.columns;
        const float upper = one_scale ? lower : matrix.scale(row, column + kSmallestBlock);
        const int zero = matrix.zero(row, column);
#pragma GCC unroll 8
        for (int at = 0; at < kMxBlock; at += kLanes) {
          const Words codes = Fp4<Isa>::codes(&bytes[at / 2]);
          const Floats elements =
              int4 ? __builtin_convertvector(std::bit_cast<Ints>(codes & 15U) - zero, Floats)
                   : Isa::look_up(Fp4<Isa>::table(127)->data(), codes);
          V::store(Fp4<Isa>::in_order(elements) * (at < kSmallestBlock ? lower : upper),
                   values + k + at);
        }
      }
    }
  }

  template <class T>
  static void round_to(const StoredBlock& block, float* values, int pitch) {
    for (int row = 0; row < block.rows; ++row, values += pitch) {
      for (int k = 0; k < block.columns; k += kLanes) {
        std::array<T, kLanes> rounded;
        V::store(V::load(values + k), rounded.data());
        V::store(V::load(rounded.data()), values + k);
      }
    }
  }

  /// Each block goes back to the standard layout first.
  static void decode_packed(const StoredBlock block, float* values, int pitch) {
    const StoredMatrix matrix = *block.matrix;
    for (int row = block.row; row < block.row + block.rows; ++row, values += pitch) {
      for (int k = 0; k < block.columns; k += kMxBlock) {
        const std::uint8_t* first =
            matrix.bytes() + matrix.encoding.packed.word(row, block.column + k);
        std::array<std::uint8_t, kMxBlock / 2> bytes{};
#pragma GCC unroll 16
        for (int byte = 0; byte < kMxBlock / 2; ++byte) {
          std::uint32_t word = 0;
          std::memcpy(&word, first + (byte % 4 * packed::kChunkBytes), sizeof word);
          bytes[byte] = packed::code_in(word, 2 * byte) | packed::code_in(word, (2 * byte) + 1)
                                                              << 4;
        }
        const std::uint8_t scale = matrix.mx_scale(row, block.column + k);
        store_block<Fp4<Isa>>(bytes.data(), Fp4<Isa>::table(scale), values + k);
      }
    }
  }

  /// For a start within a block, and the fast layouts that only a GPU takes by itself.
  static void decode_singly(const StoredBlock& block, float* values, int pitch) {
    for (int row = block.row; row < block.row + block.rows; ++row, values += pitch) {
      for (int k = 0; k < round_up(block.columns, kMxBlock); ++k) {
        values[k] = k < block.columns ? block.matrix->value(row, block.column + k) : 0;
      }
    }
  }

  static void copy_steps(const StoredBlock& block, float* panel) {
    const int decoded = round_up(block.columns, kMxBlock);
    for (int k = 0; k < block.rows; k += kLanes) {
      const DecodedRows decoded_rows(block.part(k, kLanes, 0, kPanelChannels));
      for (int n = 0; n < round_up(block.columns, kMicroPanelWidth); n += kLanes) {
        float* to = Panel::word(panel, n, k);
#pragma GCC unroll 4
        for (int step = 0; step < kLanes; ++step, to += kMicroPanelWidth) {
          V::store(n < decoded ? decoded_rows.at(step, n) : Floats{}, to);
        }
      }
    }
  }

  static void transpose_values(const StoredBlock& block, float* to) {
    const DecodedRows decoded_rows(block);
    for (int k = 0; k < block.columns; k += kLanes, to += kLanes * kMicroPanelWidth) {
      std::array<Floats, kLanes> square{};
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) square[row] = decoded_rows.at(row, k);
      Panel::store_transposed(square, to);
    }
  }

  /// MXFP4 is transposed before it is widened, which takes an eighth of the shuffles.
  static void transpose_packed(const StoredMatrix& matrix, int row, int column, float* to) {
    constexpr int kBlockWords = kMxBlock / kCodesInWord;
    const std::uint8_t* from = matrix.bytes() + matrix.elements.offset(row, column / 2);
    std::array<Floats, kLanes> square{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      std::memcpy(&square[lane], from + (lane * matrix.elements.row_stride), sizeof(Floats));
    }
    V::transpose(square);

    const Matrix& scales = matrix.encoding.scales;
    const auto* bytes =
        static_cast<const std::uint8_t*>(scales.data) + scales.offset(row, column / kMxBlock);
    std::array<std::array<float, kLanes>, kLanes / kBlockWords> factors{};
    for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
      for (int block = 0; block < kLanes / kBlockWords; ++block) {
        factors[block][lane] = kMxScales[bytes[scales.offset(lane, block)]];
      }
    }

    const typename Fp4<Isa>::Table unscaled = *Fp4<Isa>::table(127);
    for (int word = 0; word < kLanes; ++word) {
      const Floats factor = V::load(factors[word / kBlockWords].data());
      const auto codes = std::bit_cast<Words>(square[word]);
#pragma GCC unroll 8
      for (int code = 0; code < kCodesInWord; ++code, to += kMicroPanelWidth) {
        V::store(Isa::look_up(unscaled.data(), codes >> (4 * code)) * factor, to);
      }
    }
  }
};

}  // namespace evenmoe::detail::cpu::simd
