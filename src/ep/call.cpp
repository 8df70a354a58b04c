#include "ep/call.hpp"

#include <array>
#include <bit>
#include <string>
#include <utility>

#include "core/message.hpp"

namespace evenmoe::detail {
namespace {

constexpr auto kOperations = std::to_array<std::string_view>(
    {"barrier", "plan", "dispatch", "combine", "prefetch", "reduce_gradients", "push_replicas",
     "reduce_replica_gradients", "experts", "experts_backward"});
constexpr auto kOptions = std::to_array<std::string_view>(
    {"inter_rank_sync", "quantize_activations", "the gradient of gate_up", "the gradient of down",
     "the gradient of gate_up_bias", "the gradient of down_bias"});

constexpr int kOperationBits = std::bit_width(kOperations.size());
constexpr int kExactBits = kOperationBits + kOptions.size();

/// The word has come from another process, so it may be anything.
std::string_view operation_in(std::uint32_t word) {
  const std::size_t index = word % (1U << kOperationBits);
  return index < kOperations.size() ? kOperations.at(index) : "an unknown call";
}

std::string difference(CallOnRank own, CallOnRank other) {
  const int lowest = std::countr_zero(own.word ^ other.word);
  if (lowest < kOperationBits) {
    return concat("all ranks to make the same call, got ", operation_in(own.word), " on rank ",
                  own.rank, " and ", operation_in(other.word), " on rank ", other.rank);
  }
  if (lowest < kExactBits) {
    if ((own.word >> lowest) % 2 == 0) std::swap(own, other);
    return concat("all ranks or none to ask for ", kOptions.at(lowest - kOperationBits), " in ",
                  operation_in(own.word), ", got rank ", own.rank, " with it and rank ", other.rank,
                  " without");
  }
  return concat("all ranks to give ", operation_in(own.word),
                " the same shapes, types, strides and activation for their experts, got others on "
                "rank ",
                other.rank, " than on rank ", own.rank);
}

}  // namespace

Call& Call::with(Option option, bool chosen) {
  options_ |= (chosen ? 1U : 0U) << static_cast<int>(option);
  return *this;
}

Call& Call::with(std::string_view name, const TensorView& experts) {
  for (const char letter : name) mix(letter);
  mix(static_cast<int>(experts.dtype()));
  for (int axis = 1; axis < experts.rank(); ++axis) {
    mix(experts.size(axis));
    mix(experts.size(axis) > 1 ? experts.stride(axis) : 0);
  }
  return *this;
}

Call& Call::with(const Activation& activation) {
  mix(static_cast<int>(activation.kind));
  for (const bool flag : {activation.gated, activation.interleaved}) mix(flag ? 1 : 0);
  for (const float value : {activation.alpha, activation.limit, activation.up_offset})
    mix(value == 0 ? 0 : std::bit_cast<std::uint32_t>(value));
  return *this;
}

std::string_view Call::name() const { return kOperations.at(static_cast<int>(operation_)); }

std::uint32_t Call::word() const {
  const auto hash = static_cast<std::uint32_t>(hash_ >> (32 + kExactBits));
  return (hash << kExactBits) | (options_ << kOperationBits) | static_cast<int>(operation_);
}

/// The product carries every bit into the top ones, which the word keeps.
void Call::mix(std::uint64_t value) {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15U;
  hash_ = (std::rotl(hash_, 23) + value + 1) * kGoldenRatio;
}

Error disagreement(CallOnRank own, CallOnRank other) {
  return {ErrorCode::kInvalidArgument, concat("expected ", difference(own, other))};
}

}  // namespace evenmoe::detail
