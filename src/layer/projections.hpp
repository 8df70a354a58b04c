// The two matmuls of the forward pass, and the quantisation of their inputs.
#pragma once

#include <cstdint>
#include <optional>

#include "layer/stages.hpp"

namespace evenmoe::detail {

/// Changes the job's input to `rows` in Format::kFp8Row.
void read_quantized(MatmulJob& job, const QuantizedRows& rows);

/// Quantises so many rows of the job's input into the arena, and has the job read those.
QuantizeJob quantize_input(Arena& arena, MatmulJob& job, std::int64_t rows);

/// The forward pass from x's rows to the experts' outputs.
struct Projections {
  MatmulJob gate_up;
  std::optional<QuantizeJob> between;  ///< Where gate_up's kernel cannot quantise its output.
  MatmulJob down;
  ExpertsPlan plan;

  /// Chooses both kernels. Nothing may be taken from the arena afterwards.
  void choose_kernels(const Checker& check, Arena& arena, const ExpertsOptions& options);
  void run(const Backend& backend, Stream stream) const;
};

/// The experts' outputs go to the arena unless given a place.
Projections prepare_projections(const Checker& check, Arena& arena, const Rows& rows,
                                const ExpertsTensors& tensors, const Activation& activation,
                                const RowSource& x, void* output = nullptr);

}  // namespace evenmoe::detail
