// The jobs of a forward pass, wherever its rows come from.
#pragma once

#include <optional>

#include "layer/adapter_jobs.hpp"
#include "ops/choose_kernel.hpp"

namespace evenmoe::detail::layer {

/// From x to the experts' outputs.
struct ForwardJobs {
  std::optional<QuantizeJob> quantize_x;
  std::optional<DequantizeJob> widen_x;  ///< In its place, from quantised rows to rounded ones.
  std::optional<QuantizeJob> quantize_picks;  ///< In its place: see Request::quantizes_picks().
  MatmulJob gate_up;
  std::optional<AdapterJobs> gate_up_adapter;
  std::optional<QuantizeJob> quantize_activation;  ///< Unless gate_up's kernel does that.
  std::optional<QuantizeJob> keep_activation;      ///< If those codes are not the backward pass's.
  MatmulJob down;
  std::optional<AdapterJobs> down_adapter;
  ExpertsPlan plan;

  /// What comes before the rows travel.
  void prepare_x(const Backend& backend, Stream stream) const {
    if (quantize_x) backend.run(*quantize_x, stream);
    if (widen_x) backend.run(*widen_x, stream);
  }

  /// Whether activate() may run beside the transfer that brings its rows.
  [[nodiscard]] bool starts_with_overlap() const {
    return !quantize_picks && !gate_up_adapter && family_of(plan.gate_up).overlaps;
  }

  /// From there to the down projection's input.
  void activate(const Backend& backend, Stream stream) const {
    if (quantize_picks) backend.run(*quantize_picks, stream);
    if (gate_up_adapter) gate_up_adapter->to_rank.run(backend, stream);
    layer::multiply(backend, gate_up, plan.gate_up, gate_up_adapter, stream);

    // Before the activation is rounded in place.
    if (down_adapter) down_adapter->to_rank.run(backend, stream);
    if (quantize_activation) backend.run(*quantize_activation, stream);
    if (keep_activation) backend.run(*keep_activation, stream);
  }
};

}  // namespace evenmoe::detail::layer
