// The general matmul as a backend's jobs. What follows the matmul depends on where it can write:
//
//   the call                               the matmul writes    then
//   no scatter                             out                  nothing, or zeros to unused rows
//   a scatter                              its rows             each token's sum
//   fused_scatter, one pick a token        out, by slot         zeros to tokens without a row
//   fused_scatter, several                 its rows, by slot    each token's sum
//   split_k                                fp32 partial sums    the whole epilogue, and the sum
#pragma once

#include <optional>

#include "ops/arena.hpp"
#include "ops/matmul_checks.hpp"

namespace evenmoe::detail {

struct MatmulJobs {
  GroupsJob groups;
  std::optional<GroupsJob> unused_rows;  ///< Finds them, if the slots of `groups` are a gather's.
  MatmulJob matmul;
  Kernel kernel = Kernel::kAuto;
  bool multiplies = false;  ///< Not if a size is 0.
  std::optional<FinishJob> finish;
  std::optional<CombineJob> combine;  ///< The faster sum, for rows and results without scales.

  /// All but `groups`, which must have run.
  void run(const Backend& backend, Stream stream) const;
};

GroupsJob prepare_groups(Arena& arena, const MatmulProblem& problem, const MatmulTensors& tensors,
                         const MatmulOptions& options);

/// Takes the operands from `problem`, not from `tensors`.
MatmulJobs prepare_jobs(const Checker& check, Arena& arena, const MatmulProblem& problem,
                        const MatmulTensors& tensors, const MatmulOptions& options);

}  // namespace evenmoe::detail
