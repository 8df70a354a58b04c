// One projection of the layer by itself, on one device, for an activation that no kernel fuses.
// The caller applies it between two calls, to rows in the order of the slots. An adapter is two
// more such calls.
#pragma once

#include <cstddef>
#include <optional>

#include "layer/backward_jobs.hpp"

namespace evenmoe::detail::layer {

/// Without weights, gate_up:  from x [T, H] to [T * K, channels], with zeros for skipped ids.
/// With weights, down:        from the activation [T * K, I] to the weighted sum, [T, H].
struct UnfusedRequest {
  TensorView input;
  TensorView ids;
  std::optional<TensorView> weights;
  Projection projection;
  Kernel kernel = Kernel::kAuto;
  bool bitwise_invariance = false;
};

/// As in Gradients. All but `out` are outputs, contiguous or, for matrices, the transpose of that.
struct UnfusedGradients {
  TensorView out;
  std::optional<TensorView> input;
  std::optional<TensorView> weights;
  ProjectionGradients projection;
};

/// Checks the request, which it borrows. The passes go in the steps of passes.hpp.
class Unfused {
 public:
  explicit Unfused(const UnfusedRequest& request);

  [[nodiscard]] std::size_t workspace_bytes() const;
  void forward(const TensorView& out, Workspace workspace, Stream stream) const;

  [[nodiscard]] std::size_t workspace_bytes(const UnfusedGradients& gradients) const;
  void backward(const UnfusedGradients& gradients, Workspace workspace, Stream stream) const;

 private:
  struct Memory;

  [[nodiscard]] bool is_down() const { return request_.weights.has_value(); }
  void check_out(std::string_view name, const TensorView& out) const;
  /// Without gradients, for the forward pass.
  [[nodiscard]] Memory carve(Workspace workspace, const UnfusedGradients* gradients) const;
  [[nodiscard]] BackwardSteps steps(const Rows& rows) const;
  void through_down(const Memory& memory, const UnfusedGradients& gradients, Stream stream) const;
  void through_gate_up(const Memory& memory, const UnfusedGradients& gradients,
                       Stream stream) const;
  void sort(const Memory& memory, const TensorView& by_slot, Stream stream) const;

  const UnfusedRequest& request_;
  Checker check_;
  StoredStack stack_;
};

}  // namespace evenmoe::detail::layer
