#include "ep/collective/handshake.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <span>
#include <utility>

namespace evenmoe::detail {

Handshake::Handshake(Channel& channel, const DeviceOps& local, Device device, CallHeader* on_device)
    : channel_(channel),
      device_(device),
      on_device_(on_device),
      on_host_(std::reinterpret_pointer_cast<CallHeader>(
          local.allocate_on_host(channel.communicator.size() * sizeof(CallHeader)))) {}

/// Gloo cannot withdraw a message, and the peers may yet come for these.
Handshake::~Handshake() { keep_for_good(refusals_); }

void Handshake::keep_for_good(std::list<Refusal>& refusals) {
  static std::mutex mutex;
  static auto* const kept = new std::list<Refusal>;
  const std::scoped_lock lock(mutex);
  kept->splice(kept->end(), refusals);
}

void Handshake::post_answers() {
  constexpr std::int64_t kBytes = sizeof(CallHeader);
  std::vector<int> all(channel_.communicator.size());
  std::iota(all.begin(), all.end(), 0);
  const TensorView answers(on_device_, DType::kUInt8, {std::ssize(all), kBytes}, device_);
  channel_.communicator.post(
      {comm::CollectiveType::kAllgather, std::move(all)},
      {.input = TensorView(own(), DType::kUInt8, {kBytes}, device_), .output = answers});
}

bool Handshake::compare() const {
  const int rank = channel_.communicator.rank();
  const std::span<const CallHeader> all(on_host_.get(), channel_.communicator.size());
  for (const CallHeader& answer : all) {
    if (!answer.reason.text().empty()) throw DroppedCall(std::string(answer.reason.text()));
  }
  for (int other = 0; other < std::ssize(all); ++other) {
    if (all[other].call == all[rank].call) continue;
    throw DroppedCall(difference({.call = all[rank].call, .rank = rank},
                                 {.call = all[other].call, .rank = other}));
  }
  return std::ranges::all_of(all, &CallHeader::knows_route);
}

void Handshake::refuse(const CallHeader& answer, std::size_t count_bytes) {
  constexpr int kFirstRound = 1;
  comm::Link& link = channel_.link();
  const std::size_t bytes = count_bytes + sizeof(CallHeader);
  Refusal refusal{.memory = std::vector<std::byte>(link.size() * bytes)};
  const auto part_of = [&](int rank) { return refusal.memory.data() + (rank * bytes); };
  std::memcpy(part_of(link.rank()) + count_bytes, &answer, sizeof(CallHeader));
  std::vector<comm::Message> messages;
  for (int peer = 0; peer < link.size(); ++peer) {
    if (peer == link.rank()) continue;
    for (const auto direction : {comm::Direction::kReceive, comm::Direction::kSend}) {
      std::byte* const part = part_of(direction == comm::Direction::kSend ? link.rank() : peer);
      messages.push_back({direction, peer, kFirstRound, part, count_bytes});
      messages.push_back({direction, peer, kFirstRound, part + count_bytes, sizeof(CallHeader)});
    }
  }
  if (messages.empty()) return;
  refusal.batch = link.post(messages, {});
  refusals_.push_back(std::move(refusal));
}

void Handshake::finish_refusals() {
  for (const Refusal& refusal : std::exchange(refusals_, {}))
    refusal.batch->wait(channel_.timeout());
}

}  // namespace evenmoe::detail
