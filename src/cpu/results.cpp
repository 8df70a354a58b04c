#include "cpu/results.hpp"

#include <algorithm>

#include "cpu/elements.hpp"

namespace evenmoe::detail::cpu {

void load_bias(const MatmulJob& job, const Group& group, const AccumulatorLayout& layout,
               float* bias) {
  if (job.bias.data == nullptr) return;
  const Matrix biases = job.bias_of(group.source);
  for (int column = 0; column < layout.columns(); column += layout.range_pitch) {
    const int first = layout.channel_of(column);
    for (int n = 0; n < layout.range_channels; ++n) {
      bias[column + n] = float_at(biases, group.weight_index, first + n);
    }
  }
}

Factors factors_of(const MatmulJob& job, int row) {
  const auto term = [row](const Matrix& terms) {
    return terms.data == nullptr ? 1 : read_float(terms.data, terms.dtype, terms.offset(row, 0));
  };
  return {.beta = job.bias.data == nullptr ? 1 : term(job.terms.betas),
          .alpha = job.terms.alpha,
          .gamma = term(job.terms.gammas)};
}

TileWriter::TileWriter(const MatmulJob& job, const IsaRoutines& routines, float* spare)
    : job_(&job),
      encoder_(job.encoder, job.output, job.output_dtype, job.width),
      encoded_(is_fp8(job.output_dtype) || !job.encoder.plain()),
      finish_(routines.widened(encoded_ ? DType::kFloat32 : job.output_dtype).finish),
      spare_(spare) {}

void TileWriter::store(const Tile& tile, const AccumulatorLayout& layout, float* accumulators) {
  const MatmulJob& job = *job_;
  if (job.partials != nullptr) return store_partials(tile, layout, accumulators);
  float* bias = accumulators + (tile.rows * layout.stride());
  load_bias(job, *tile.group, layout, bias);

  const bool rows_differ = encoded_ || job.output_by_slot || job.terms.betas.data != nullptr ||
                           job.terms.gammas.data != nullptr;
  const int rows = rows_differ ? 1 : tile.rows;
  const int slice =
      round_up(ceil_div(tile.columns, std::max(job.tuning.epilogue_subtile, 1)), kMxBlock);
  for (int column = 0; column < tile.columns; column += slice) {
    for (int row = 0; row < tile.rows; row += rows) {
      store_rows({.accumulators = accumulators + (row * layout.stride()) + (column * layout.spread),
                  .bias = bias + (column * layout.spread),
                  .accumulator_stride = layout.stride(),
                  .rows = rows,
                  .width = std::min(slice, tile.columns - column),
                  .up_column = layout.range_pitch,
                  .activation = job.activation,
                  .factors = factors_of(job, tile.first_row + row)},
                 tile.first_row + row, tile.first_column + column);
    }
  }
}

void TileWriter::store_partials(const Tile& tile, const AccumulatorLayout& layout,
                                const float* accumulators) const {
  const std::int64_t first_row = (std::int64_t{tile.split} * job_->max_rows) + tile.first_row;
  for (int row = 0; row < tile.rows; ++row, accumulators += layout.stride()) {
    float* partials = job_->partials + ((first_row + row) * job_->channels());
    for (int column = 0; column < layout.columns(); column += layout.range_pitch) {
      std::copy_n(accumulators + column, layout.range_channels,
                  partials + layout.channel_of(column));
    }
  }
}

void TileWriter::store_rows(Epilogue epilogue, int row, int column) {
  const MatmulJob& job = *job_;
  const int output_row = job.output_by_slot ? job.layout.row_slot[row] : row;
  const bool keeps = job.pre_activation != nullptr;
  if (!encoded_) {
    const auto corner = [&](void* matrix, std::int64_t first_row, int width) {
      return static_cast<std::byte*>(matrix) +
             (((first_row * width) + column) * size_of(job.output_dtype));
    };
    epilogue.output = corner(job.output, output_row, job.width);
    if (keeps) epilogue.pre_activation = corner(job.pre_activation, row, job.channels());
    epilogue.output_stride = job.width;
    return finish_(epilogue);
  }

  const int count = epilogue.width;
  epilogue.output = spare_;
  if (keeps) epilogue.pre_activation = spare_ + count;
  epilogue.output_stride = count;
  finish_(epilogue);
  encoder_.store(spare_, output_row, column, count);
  if (!keeps) return;
  RowEncoder kept({}, job.pre_activation, job.output_dtype, job.channels());
  kept.store(spare_ + count, row, column, count);
  if (job.activation.gated) kept.store(spare_ + (2 * count), row, job.width + column, count);
}

}  // namespace evenmoe::detail::cpu
