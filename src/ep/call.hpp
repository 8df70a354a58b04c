// What a rank has been asked to do, for the ranks to compare. Without it, calls that differ would
// pair up barrier for barrier, and mix one's rows or replicas into the other's.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "comm/exclusive_use.hpp"
#include "core/portability.hpp"
#include "evenmoe/ep.hpp"

namespace evenmoe::detail {

/// One to one, and each bit affects all.
EVENMOE_HOST_DEVICE std::uint32_t scramble(std::uint32_t value) {
  constexpr std::uint32_t kGoldenRatio = 0x9E3779B9U;
  value = (value ^ (value >> 16)) * kGoldenRatio;
  value = (value ^ (value >> 15)) * kGoldenRatio;
  return value ^ (value >> 16);
}

struct Signature {
  std::uint32_t operation;  ///< With its options.
  std::uint32_t layer;      ///< This and the next as in ep::LayerCall.
  std::uint32_t copy;
  std::uint32_t experts;  ///< A hash of how their bytes are read.
  /// A hash of what only the device knows: the stamp of a plan or of a forward pass, or a table.
  std::uint32_t subject;

  /// Never 0. Calls that differ in one field have different words, but for 0 counting as 1.
  [[nodiscard]] EVENMOE_HOST_DEVICE std::uint32_t word() const {
    const std::uint32_t hash =
        scramble(scramble(scramble(scramble(operation) + layer) + copy) + experts) + subject;
    return hash == 0 ? 1 : hash;
  }

  friend EVENMOE_HOST_DEVICE bool operator==(const Signature& one, const Signature& other) {
    return one.operation == other.operation && one.layer == other.layer && one.copy == other.copy &&
           one.experts == other.experts && one.subject == other.subject;
  }
};

/// Why a rank dropped a call, as its peers will report it.
struct Reason {
  /// A long one is cut short.
  static Reason of(std::string_view text);
  /// It may have come from another process.
  [[nodiscard]] std::string_view text() const;

  char letters[384];
};

/// Every rank drops this call, and the next one finds them in step again.
class DroppedCall : public ReportedError {
 public:
  explicit DroppedCall(const std::string& reason)
      : ReportedError(ErrorCode::kInvalidArgument, reason) {}
};

class Call {
 public:
  enum class Operation : std::uint8_t {
    kBarrier,
    kPlan,
    kDispatch,
    kCombine,
    kPrefetch,
    kPushExperts,
    kReduceGradients,
    kPushReplicas,
    kReduceReplicaGradients,
    kExperts,
    kExpertsBackward,
    kReserve,
    kDestroy,
  };

  enum class Option : std::uint8_t {
    kInterRankSync,
    kApplyWeights,
    kWeights,
    kFp8Training,  ///< Before those that it implies, since the first difference is reported.
    kQuantizeActivations,
    kGateUpGradient,
    kDownGradient,
    kGateUpBiasGradient,
    kDownBiasGradient,
    kUe8m0,
    kFp8Rows,
    kScales,
    kBitwiseInvariance,
    kGateUpAdapterGradients,
    kDownAdapterGradients,
    kLatencyPath,
  };

  explicit Call(Operation operation) : operation_(operation) {}

  Call& with(Option option, bool chosen);
  /// All that decides how one expert's bytes are read: not their number, nor the stride between.
  Call& with(std::string_view name, const TensorView& experts);
  Call& with(const Activation& activation);
  Call& with(const ep::LayerCall& layer);
  Call& with_size(std::uint64_t size);
  /// Integers on the device that must be the same on all ranks.
  Call& about(const std::int32_t* words, int count);

  [[nodiscard]] Operation operation() const { return operation_; }
  [[nodiscard]] std::string_view name() const;
  /// Its subject is left to the device.
  [[nodiscard]] Signature signature() const;
  [[nodiscard]] const std::int32_t* subject() const { return subject_; }
  [[nodiscard]] int subject_count() const { return subject_count_; }

 private:
  void mix(std::uint64_t value);

  Operation operation_;
  std::uint32_t options_ = 0;
  std::uint32_t layer_ = ep::LayerCall::kUnnamed;
  std::uint32_t copy_ = 0;
  std::uint64_t hash_ = 0;
  const std::int32_t* subject_ = nullptr;
  int subject_count_ = 0;
};

struct CallOnRank {
  Signature call;
  int rank;
};

/// Says how two calls differ. It does not name the operation.
std::string difference(CallOnRank own, CallOnRank other);

}  // namespace evenmoe::detail
