// What a rank has been asked to do, in one word that the ranks compare. Without it, calls that
// differ would pair up barrier for barrier, and mix one's rows or replicas into the other's.
#pragma once

#include <cstdint>
#include <string_view>

#include "evenmoe/activation.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

class Call {
 public:
  enum class Operation : std::uint8_t {
    kBarrier,
    kPlan,
    kDispatch,
    kCombine,
    kPrefetch,
    kReduceGradients,
    kPushReplicas,
    kReduceReplicaGradients,
    kExperts,
    kExpertsBackward,
  };

  enum class Option : std::uint8_t {
    kInterRankSync,
    kQuantizeActivations,
    kGateUpGradient,
    kDownGradient,
    kGateUpBiasGradient,
    kDownBiasGradient,
  };

  explicit Call(Operation operation) : operation_(operation) {}

  Call& with(Option option, bool chosen);
  /// All that decides how one expert's bytes are read: not their number, nor the stride between.
  Call& with(std::string_view name, const TensorView& experts);
  Call& with(const Activation& activation);

  [[nodiscard]] std::string_view name() const;
  /// The operation and the options exactly, and a hash of the rest in 22 bits.
  [[nodiscard]] std::uint32_t word() const;

 private:
  void mix(std::uint64_t value);

  Operation operation_;
  std::uint32_t options_ = 0;
  std::uint64_t hash_ = 0;
};

struct CallOnRank {
  std::uint32_t word;
  int rank;
};

/// Says how two calls differ. It does not name the operation.
Error disagreement(CallOnRank own, CallOnRank other);

}  // namespace evenmoe::detail
