// The jobs of a low-rank adapter. Rows go down to its rank and up again, by two thin matmuls beside
// the projection's own, so the weights may be in any format and b * a is never formed.
#pragma once

#include <optional>

#include "core/backend.hpp"
#include "layer/request.hpp"
#include "layer/rows.hpp"

namespace evenmoe::detail::layer {

/// A matmul by one of an adapter's factors.
struct ThinProduct {
  MatmulJob job;
  Kernel kernel = Kernel::kAuto;
  const ProjectionNames* names = nullptr;  ///< The factor's.

  void run(const Backend& backend, Stream stream) const;
};

struct AdapterJobs {
  ThinProduct to_rank;
  std::optional<ThinProduct> from_rank;  ///< Absent if only the factors' gradients are wanted.
  UpdateJob update;

  /// After to_rank and the projection's own matmul.
  void add(const Backend& backend, Stream stream) const;
};

/// Contiguous, by the Layout's row.
struct AdapterMemory {
  RowSource at_rank;
  RowSource update;
  /// For the weights' product, if an activation follows. Otherwise the update is added in place.
  std::optional<RowSource> base;
};

/// Describes the jobs, and chooses their kernels.
class AdapterSteps {
 public:
  AdapterSteps(const Checker& check, const Rows& rows, bool bitwise_invariance)
      : check_(check), rows_(rows), bitwise_invariance_(bitwise_invariance) {}

  /// Takes the matmul's activation and pre-activation over. Its input must not be quantised yet.
  [[nodiscard]] AdapterJobs forward(const Projection& projection, const RowSource& input,
                                    const AdapterMemory& memory, MatmulJob& matmul) const;
  /// Adds to the output of a matmul that goes back through the projection, if there is one.
  [[nodiscard]] AdapterJobs backward(const Projection& projection, const RowSource& gradient,
                                     const AdapterMemory& memory, const MatmulJob* matmul) const;
  /// The rows that the forward pass multiplied by b.
  [[nodiscard]] ThinProduct by_a(const Projection& projection, const RowSource& input,
                                 const RowSource& output) const;

 private:
  [[nodiscard]] ThinProduct product(MatmulJob job, const Projection& factor) const;
  [[nodiscard]] UpdateJob update_of(const MatmulJob& matmul, const RowSource& update) const;

  const Checker& check_;
  const Rows& rows_;
  bool bitwise_invariance_;
};

}  // namespace evenmoe::detail::layer
