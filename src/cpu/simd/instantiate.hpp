// Gathers the vector code into the tables that the drivers call.
#pragma once

#include <algorithm>

#include "cpu/routines.hpp"
#include "cpu/simd/activation_backward.hpp"
#include "cpu/simd/combine.hpp"
#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/loader.hpp"
#include "cpu/simd/narrow_loader.hpp"
#include "cpu/simd/narrow_stream_kernel.hpp"
#include "cpu/simd/outer_kernel.hpp"
#include "cpu/simd/panel_kernel.hpp"
#include "cpu/simd/stream_kernel.hpp"

namespace evenmoe::detail::cpu::simd {

template <class Isa>
const IsaRoutines& isa_routines();

// The entry points are flattened: a helper from a shared header that was left out of line would
// be compiled with this file's instruction set, and the linker might keep that copy for everyone.
template <class Arithmetic, auto kIsaRoutines = isa_routines<typename Arithmetic::Isa>,
          class Isa = typename Arithmetic::Isa, class T = typename Arithmetic::Element>
inline constexpr Routines kRoutines{.isa = kIsaRoutines,
                                    .step_depth = Arithmetic::kStepDepth,
                                    .stream_rows = std::min(Isa::kLanes, kMaxStreamRows),
                                    .load_input = Loader<Arithmetic>::input,
                                    .load_panel = Loader<Arithmetic>::panel,
                                    .multiply_panel = PanelKernel<Arithmetic>::multiply,
                                    .multiply_stream = StreamKernel<Arithmetic>::multiply,
                                    .finish = finish<Isa, T>,
                                    .combine = combine<Isa, T>,
                                    .activation_backward = activation_backward<Isa, T>,
                                    .load_rows = Loader<Arithmetic>::rows,
                                    .multiply_outer = OuterKernel<Arithmetic>::multiply};

template <class Isa>
const Routines& widened_routines(DType dtype) {
  if (dtype == DType::kBFloat16) return kRoutines<Widened<Isa, BFloat16>>;
  if (dtype == DType::kFloat16) return kRoutines<Widened<Isa, Float16>>;
  return kRoutines<Widened<Isa, float>>;
}

template <class Isa>
[[gnu::flatten]] void load_row(const StoredMatrix& matrix, int row, int column, int columns,
                               float* words) {
  const Matrix& elements = matrix.elements;
  const int bytes = size_of(elements.dtype);
  if (bytes == 1) {
    return NarrowLoader<Isa>::decode(
        {.matrix = &matrix, .row = row, .rows = 1, .column = column, .columns = columns}, words, 0);
  }
  widened_routines<Isa>(elements.dtype)
      .load_input(matrix.bytes() + (elements.offset(row, column) * bytes), elements.column_stride,
                  columns, words);
}

template <class Isa>
const IsaRoutines& isa_routines() {
  static constexpr IsaRoutines kTable{.widened = widened_routines<Isa>,
                                      .load_row = load_row<Isa>,
                                      .load_panel = NarrowLoader<Isa>::panel,
                                      .arrange_input = NarrowStreamKernel<Isa>::arrange,
                                      .multiply_stream = NarrowStreamKernel<Isa>::multiply};
  return kTable;
}

}  // namespace evenmoe::detail::cpu::simd
