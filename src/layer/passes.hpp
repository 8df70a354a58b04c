// The layer's two passes, on one device or across ranks. Each goes in three steps:
//
//   1. The constructor checks the request.
//   2. carve() divides a workspace, by shapes alone. Over none, it gives the size to allocate.
//   3. describe() makes the jobs and chooses their kernels. Nothing runs until all are accepted.
//
// A pass borrows its arguments. `ranks` is null on one device.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "core/kernel_family.hpp"
#include "layer/backward_jobs.hpp"
#include "layer/forward_jobs.hpp"
#include "layer/request.hpp"

namespace evenmoe::detail::layer {

class Ranks;

/// What both passes do first.
class Pass {
 protected:
  Pass(std::string_view operation, const Request& request, Ranks* ranks);

  [[nodiscard]] Rows take_rows(Arena& arena) const;
  /// Where the matmuls find the rows of a [T, H] tensor: in it, or in the ranks' buffer.
  [[nodiscard]] RowSource rows_of(const TensorView& tokens) const;
  /// Where the last matmul leaves its rows of H: in the workspace, or over those in the buffer.
  [[nodiscard]] RowSource take_results(Arena& arena, const Rows& rows) const;

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  const Request& request_;
  Ranks* ranks_;
  Checker check_;
  Sizes sizes_;
  // NOLINTEND(misc-non-private-member-variables-in-classes)
};

class Forward : Pass {
 public:
  explicit Forward(const Request& request, Ranks* ranks = nullptr)
      : Pass("experts", request, ranks) {}

  /// Apart from the rest, so that a caller can learn that the sizes are sound before allocating it.
  void check_out(const TensorView& out) const;
  [[nodiscard]] std::size_t workspace_bytes() const;
  [[nodiscard]] ExpertsPlan plan() const;
  void run(const TensorView& out, Workspace workspace, Stream stream) const;

 private:
  struct Memory {
    Rows rows;
    RowSource activation;
    RowSource outputs;  ///< The experts'.
    QuantizedRows quantized_x;
    RowSource rounded_x;  ///< In its place, if gate_up takes rounded rows.
    QuantizedRows quantized_activation;
    Matrix row_weights;  ///< If the down projection applies them.
    AdapterMemory gate_up_adapter;
    AdapterMemory down_adapter;
    std::size_t bytes = 0;
  };

  /// Of the tokens that a rank has received on the latency path. It ends before their sums.
  Forward(const Request& received, const Ranks& receiver)
      : Pass("experts", received, nullptr), receiver_(&receiver) {}

  /// That pass, if this one takes that path.
  [[nodiscard]] std::optional<Forward> of_received() const;
  [[nodiscard]] bool down_applies_weights() const;
  [[nodiscard]] Memory carve(Workspace workspace) const;
  void take_adapters(Arena& arena, Memory& memory) const;
  [[nodiscard]] ForwardJobs describe(const Memory& memory) const;
  bool take_layer_kernel(ForwardJobs& jobs, const SortJob& sort) const;
  /// Likewise for Request::route.
  bool take_route(ForwardJobs& jobs) const;
  [[nodiscard]] Kernel kernel_for(const MatmulJob& job) const;
  static Fusions fusions(const MatmulJob& job, Kernel kernel);
  /// On one device, up to the experts' outputs.
  void multiply(const ForwardJobs& jobs, const Memory& memory, Stream stream) const;
  void run_on_one_device(ForwardJobs& jobs, const Memory& memory, const TensorView& out,
                         Stream stream) const;

  // In quantized_rows.cpp.
  void take_quantized_rows(Arena& arena, Memory& memory) const;
  void quantize_x(ForwardJobs& jobs, const Memory& memory) const;
  void quantize_activation(ForwardJobs& jobs, const Memory& memory) const;
  void arrange_quantized_rows(ForwardJobs& jobs, const Memory& memory) const;

  const Ranks* receiver_ = nullptr;
};

class Backward : Pass {
 public:
  Backward(const Request& request, const Gradients& gradients, Ranks* ranks = nullptr);

  [[nodiscard]] std::size_t workspace_bytes() const;
  [[nodiscard]] ExpertsPlan plan() const;
  void run(Workspace workspace, Stream stream) const;

 private:
  struct Tokens;
  struct Memory;

  /// Whether any gradient lies behind the down projection. Only that of its bias does not.
  [[nodiscard]] bool multiplies() const;
  [[nodiscard]] Memory carve(Workspace workspace) const;
  [[nodiscard]] Tokens take_tokens(Arena& arena, const Rows& rows, const TensorView& tokens,
                                   bool rounded) const;
  [[nodiscard]] Fp8Operands take_fp8_operands(Arena& arena, const Memory& memory) const;
  [[nodiscard]] std::optional<LiveRowsJob> thin_operands(const Memory& memory,
                                                         const DownBackwardJob& down) const;
  [[nodiscard]] BackwardJobs describe(const Memory& memory) const;

  const Gradients& gradients_;
};

}  // namespace evenmoe::detail::layer
