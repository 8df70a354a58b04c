#pragma once

#include <cstddef>
#include <string>
#include <variant>

#include "core/jobs/adapter.hpp"
#include "core/jobs/backward.hpp"
#include "core/jobs/formats.hpp"
#include "core/jobs/forward.hpp"
#include "core/jobs/general.hpp"
#include "core/jobs/routing.hpp"
#include "core/jobs/rows.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// The jobs that need no choice of kernel. Each backend has an overload of run() for each.
using AnyJob =
    std::variant<const RouteJob*, const SortJob*, const BatchJob*, const BlockViewJob*,
                 const CombineJob*, const QuantizeJob*, const DequantizeJob*, const RelayoutJob*,
                 const GroupsJob*, const FinishJob*, const SelectJob*, const RoutingTablesJob*,
                 const SwigluJob*, const ShuffleJob*, const RouteBackwardJob*,
                 const RoutingGradientJob*, const BiasGradientJob*, const RowWeightsJob*,
                 const UpdateJob*, const LiveRowsJob*, const ActivationBackwardJob*,
                 const RoundColumnsJob*, const RoundGradientJob*, const RefreshJob*>;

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

  /// `kernel` is one of info().kernels, and choose_kernel() accepted it for this job.
  virtual void matmul(const MatmulJob& job, Kernel kernel, Stream stream) const = 0;
  virtual void down_backward(const DownBackwardJob& job, Kernel kernel, Stream stream) const = 0;
  virtual void weight_gradient(const WeightGradientJob& job, Kernel kernel,
                               Stream stream) const = 0;

  template <class Job>
  void run(const Job& job, Stream stream) const {
    dispatch(&job, stream);
  }

 private:
  virtual void dispatch(AnyJob job, Stream stream) const = 0;
};

const Backend& cpu_backend();

/// Throws kUnavailable if there is no such GPU, or the build has no CUDA.
const Backend& cuda_backend(int index);

/// Of the toolkit; empty in a CPU-only build.
std::string cuda_version();

}  // namespace evenmoe::detail
