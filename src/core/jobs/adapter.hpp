// What a low-rank adapter asks of a backend, besides matmuls. See forward.hpp.
#pragma once

#include <cstdint>

#include "core/jobs/backward.hpp"

namespace evenmoe::detail {

/// Joins an adapter's product to that of the weights. For the rows of every group, in fp32:
///   output = activation(base + update)
/// All matrices are contiguous, go by the Layout's row, and have one type.
struct UpdateJob {
  Layout layout;
  int max_rows = 0;
  const void* base = nullptr;  ///< [max_rows, channels()], in the weights' order of channels.
  const void* update = nullptr;
  Activation activation = kNoActivation;
  void* pre_activation = nullptr;  ///< If not null, as MatmulJob::pre_activation.
  void* output = nullptr;          ///< [max_rows, width]. Without a gate it may be `base`.
  DType dtype = DType::kFloat32;
  int width = 0;

  [[nodiscard]] EVENMOE_HOST_DEVICE int channels() const {
    return activation.gated ? 2 * width : width;
  }
};

/// Readies thin matrices for the factors' gradients. For the rows of every group, each `to` gets
/// its `from`; or zeros where the row is dead, since that may hold NaN.
struct LiveRowsJob {
  static constexpr int kMaxMatrices = 3;

  struct Copy {
    const void* from = nullptr;  ///< Contiguous, by the Layout's row.
    void* to = nullptr;          ///< Likewise. It may be `from`.
    int width = 0;               ///< 0 means absent.
    bool weighs = false;         ///< By the row's routing weight.
  };

  Layout layout;
  int max_rows = 0;
  const std::int32_t* live_slots = nullptr;  ///< See DownBackwardJob.
  RowWeights weights;
  DType dtype = DType::kFloat32;
  Copy copies[kMaxMatrices];
};

}  // namespace evenmoe::detail
