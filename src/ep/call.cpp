#include "ep/call.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <string>
#include <utility>

#include "core/message.hpp"

namespace evenmoe::detail {
namespace {

using Operation = Call::Operation;

constexpr auto kOperations = std::to_array<std::string_view>(
    {"barrier", "plan", "dispatch", "combine", "prefetch", "push_experts", "reduce_gradients",
     "push_replicas", "reduce_replica_gradients", "experts", "experts_backward", "reserve",
     "destroy"});
constexpr auto kOptions = std::to_array<std::string_view>(
    {"inter_rank_sync", "apply_weights", "routing weights", "fp8 training", "quantize_activations",
     "the gradient of gate_up", "the gradient of down", "the gradient of gate_up_bias",
     "the gradient of down_bias", "scale_format ue8m0", "a gate_up whose rows travel as fp8",
     "fp8 rows", "bitwise_invariance", "the gradients of gate_up_lora",
     "the gradients of down_lora", "the latency path (a call that wants no gradient)"});

constexpr int kOperationBits = std::bit_width(kOperations.size());

Operation operation_of(const Signature& call) {
  return static_cast<Operation>(call.operation % (1U << kOperationBits));
}

/// The signature has come from another process, so it may be anything.
std::string_view name_of(const Signature& call) {
  const auto index = static_cast<std::size_t>(operation_of(call));
  return index < kOperations.size() ? kOperations.at(index) : "an unknown call";
}

std::string layer_of(const Signature& call) {
  if (call.layer == ep::LayerCall::kUnnamed) return "an unnamed one";
  return concat(call.copy == 0 ? "" : concat("copy ", call.copy, " of "), "layer ", call.layer);
}

std::string_view rule_for_subject(Operation operation) {
  if (operation == Operation::kExpertsBackward) return "be in the backward pass of the same call";
  return "pass the same plan";
}

std::string expectation(CallOnRank own, CallOnRank other) {
  const std::string_view name = name_of(own.call);
  const auto both = [&](auto describe) {
    return concat(", got ", describe(own.call), " on rank ", own.rank, " and ",
                  describe(other.call), " on rank ", other.rank);
  };
  const std::string others = concat(" on rank ", other.rank, " than on rank ", own.rank);
  if (operation_of(own.call) != operation_of(other.call))
    return concat("all ranks to make the same call", both(name_of));
  if (own.call.layer != other.call.layer || own.call.copy != other.call.copy) {
    return concat("all ranks to run the same layer", both(layer_of),
                  " (they are numbered in the order made)");
  }
  const std::uint32_t options = (own.call.operation ^ other.call.operation) >> kOperationBits;
  if (const std::size_t option = std::countr_zero(options); option < kOptions.size()) {
    if ((own.call.operation >> (kOperationBits + option)) % 2 == 0) std::swap(own, other);
    return concat("all ranks or none to ask for ", kOptions.at(option), " in ", name, ", got rank ",
                  own.rank, " with it and rank ", other.rank, " without");
  }
  if (operation_of(own.call) == Operation::kReserve)
    return concat("parameters to need the same pool on all ranks, got another", others);
  if (own.call.experts != other.call.experts) {
    return concat("all ranks to give ", name,
                  " the same shapes, types, strides and activation for their experts, got others",
                  others);
  }
  return concat("all ranks to ", rule_for_subject(operation_of(own.call)), ", got another", others);
}

}  // namespace

Reason Reason::of(std::string_view text) {
  Reason reason{};
  text.copy(std::data(reason.letters), sizeof(letters));
  return reason;
}

std::string_view Reason::text() const {
  return {std::begin(letters), std::ranges::find(letters, 0)};
}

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
  for (const float value : {activation.alpha, activation.limit, activation.up_offset,
                            activation.gate_cap, activation.up_cap})
    mix(value == 0 ? 0 : std::bit_cast<std::uint32_t>(value));
  return *this;
}

std::string_view Call::name() const { return kOperations.at(static_cast<int>(operation_)); }

Call& Call::with(const ep::LayerCall& layer) {
  layer_ = layer.layer;
  copy_ = layer.copy;
  return *this;
}

Call& Call::with_size(std::uint64_t size) {
  mix(size);
  return *this;
}

Call& Call::about(const std::int32_t* words, int count) {
  subject_ = words;
  subject_count_ = count;
  return *this;
}

Signature Call::signature() const {
  return {.operation = (options_ << kOperationBits) | static_cast<int>(operation_),
          .layer = layer_,
          .copy = copy_,
          .experts = static_cast<std::uint32_t>(hash_ >> 32),
          .subject = 0};
}

/// The product carries every bit into the top ones, which the signature keeps.
void Call::mix(std::uint64_t value) {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15U;
  hash_ = (std::rotl(hash_, 23) + value + 1) * kGoldenRatio;
}

std::string difference(CallOnRank own, CallOnRank other) {
  return concat("expected ", expectation(own, other));
}

}  // namespace evenmoe::detail
