// The general matmul's arguments, checked and reduced to one form for all three modes.
#pragma once

#include <cstdint>

#include "evenmoe/matmul.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail {

enum class MatmulMode : std::uint8_t { kPlain, kBatched, kRagged };

/// Any of the sizes may be 0.
struct MatmulProblem {
  MatmulMode mode = MatmulMode::kPlain;
  StoredMatrix input;  ///< A batch's matrices, one under the other.
  ExpertWeights weights;
  int inputs = 0;    ///< Rows of `input`.
  int rows = 0;      ///< Of the product.
  int slots = 0;     ///< As many as the rows, without a gather or a scatter.
  int outputs = 0;   ///< Rows of the output.
  int channels = 0;  ///< Of the weights.
  int width = 0;     ///< Of the output.
  int depth = 0;
};

MatmulProblem checked_problem(const Checker& check, const MatmulTensors& tensors,
                              const MatmulOptions& options);

/// That it has so many bytes, and that they hold none of the tensors.
void check_workspace(const Checker& check, Workspace workspace, std::size_t bytes,
                     const MatmulTensors& tensors);

}  // namespace evenmoe::detail
