#pragma once

#include <cstddef>
#include <string>

#include "core/jobs/backward.hpp"
#include "core/jobs/formats.hpp"
#include "core/jobs/forward.hpp"
#include "core/jobs/general.hpp"
#include "core/jobs/routing.hpp"
#include "core/jobs/rows.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// The kernels of one device. Instances are immutable and live as long as the process.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend(Backend&&) = delete;
  Backend& operator=(const Backend&) = delete;
  Backend& operator=(Backend&&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;

  /// At most 15 MiB. Consecutive matmuls may share it.
  [[nodiscard]] virtual std::size_t matmul_scratch_bytes() const = 0;

  virtual void route(const RouteJob& job, Stream stream) const = 0;
  virtual void sort(const SortJob& job, Stream stream) const = 0;
  virtual void batch(const BatchJob& job, Stream stream) const = 0;
  virtual void block_view(const BlockViewJob& job, Stream stream) const = 0;
  /// `kernel` is one of info().kernels, and choose_kernel() accepted it for this job.
  virtual void matmul(const MatmulJob& job, Kernel kernel, Stream stream) const = 0;
  virtual void combine(const CombineJob& job, Stream stream) const = 0;
  virtual void recompute(const RecomputeJob& job, Stream stream) const = 0;

  virtual void quantize(const QuantizeJob& job, Stream stream) const = 0;
  virtual void dequantize(const DequantizeJob& job, Stream stream) const = 0;
  virtual void relayout(const RelayoutJob& job, Stream stream) const = 0;
  virtual void groups(const GroupsJob& job, Stream stream) const = 0;
  virtual void finish(const FinishJob& job, Stream stream) const = 0;

  virtual void select(const SelectJob& job, Stream stream) const = 0;
  virtual void routing_tables(const RoutingTablesJob& job, Stream stream) const = 0;
  virtual void swiglu(const SwigluJob& job, Stream stream) const = 0;
  virtual void shuffle(const ShuffleJob& job, Stream stream) const = 0;

  virtual void route_backward(const RouteBackwardJob& job, Stream stream) const = 0;
  virtual void down_backward(const DownBackwardJob& job, Kernel kernel, Stream stream) const = 0;
  virtual void routing_gradient(const RoutingGradientJob& job, Stream stream) const = 0;
  virtual void weight_gradient(const WeightGradientJob& job, Kernel kernel,
                               Stream stream) const = 0;
  virtual void bias_gradient(const BiasGradientJob& job, Stream stream) const = 0;
};

const Backend& cpu_backend();

/// Throws kUnavailable if there is no such GPU, or the build has no CUDA.
const Backend& cuda_backend(int index);

/// Of the toolkit; empty in a CPU-only build.
std::string cuda_version();

}  // namespace evenmoe::detail
