// The jobs of a low-rank adapter. A thin matmul takes the rows down to its rank. The way up again
// is a few more steps of the projection's own matmul, if its kernel can do that, and otherwise
// another thin matmul. So the weights may be in any format, and b * a is never formed.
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
  std::optional<UpdateJob> update;       ///< Absent if from_rank is part of the matmul.

  /// The projection's matmul, with from_rank in it if that is where it belongs.
  [[nodiscard]] MatmulJob joined(MatmulJob matmul) const;
};

/// Runs a projection's matmul, and all of its adapter that follows to_rank.
void multiply(const Backend& backend, const MatmulJob& matmul, Kernel kernel,
              const std::optional<AdapterJobs>& adapter, Stream stream);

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
  /// `kernel` is what the caller asks for, for the weights.
  AdapterSteps(const Checker& check, const Rows& rows, Kernel kernel, bool bitwise_invariance)
      : check_(check), rows_(rows), kernel_(kernel), bitwise_invariance_(bitwise_invariance) {}

  /// It may take the matmul's activation and pre-activation over. `input` is the matmul's before
  /// any rounding, and `quantizes` says whether there is one.
  [[nodiscard]] AdapterJobs forward(const Projection& projection, const RowSource& input,
                                    const AdapterMemory& memory, MatmulJob& matmul,
                                    bool quantizes) const;
  /// Adds to the output of a matmul that goes back through the projection, if there is one.
  [[nodiscard]] AdapterJobs backward(const Projection& projection, const RowSource& gradient,
                                     const AdapterMemory& memory, const MatmulJob* matmul,
                                     Kernel kernel) const;

 private:
  [[nodiscard]] ThinProduct product(MatmulJob job, const Projection& factor) const;
  [[nodiscard]] ThinProduct to_rank(MatmulJob job, const Projection& factor) const;
  [[nodiscard]] UpdateJob update_of(const MatmulJob& matmul, const RowSource& update) const;

  const Checker& check_;
  const Rows& rows_;
  Kernel kernel_;
  bool bitwise_invariance_;
};

}  // namespace evenmoe::detail::layer
