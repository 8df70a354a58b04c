// What the latency path asks of a device. See exchange.hpp beside this.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ep/jobs.hpp"

namespace evenmoe::detail {

/// Token t of rank r has place r * tokens + t in all but `returned`.
struct Inbox {
  int tokens = 0;  ///< The most that a rank sends.
  DType dtype = DType::kBFloat16;
  Plane rows;
  std::int32_t* ids = nullptr;  ///< [places, K], among this rank's experts. Other picks are -1.
  float* weights = nullptr;     ///< [places, K]
  /// A copy of `ids` that no peer writes, not even a late one of a call that was dropped.
  std::int32_t* own_ids = nullptr;
  Plane returned;  ///< That place has what rank r made of this rank's token t.
  std::uint32_t* finished_blocks = nullptr;  ///< Of a kernel; zero in between.
};

/// Where ranks share no memory, what is for rank r waits at r's places here until a message takes
/// it to this rank's places in r's Inbox.
struct Outbox {
  std::byte* rows = nullptr;  ///< The tokens, and later the rows that return.
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
};

struct LatencyRequest {
  int tokens = 0;
  Plane x;
  Matrix ids;
  Matrix weights;
  Plane out;
  // Of the received picks, once they are multiplied.
  Plane results;
  const std::int32_t* slot_row = nullptr;
  bool apply_weights = false;  ///< Unless the results have them.
};

struct LatencyJob {
  Peers peers;
  Inbox inbox;
  Outbox outbox;  ///< Absent if the inboxes are symmetric.
  LatencyRequest request;

  /// If not, the job waits for its peers.
  [[nodiscard]] EVENMOE_HOST_DEVICE bool by_messages() const { return outbox.rows != nullptr; }

  /// Where this rank writes a token's part of one of the inbox's arrays, which has `width` elements
  /// for each place.
  template <class T>
  [[nodiscard]] EVENMOE_HOST_DEVICE T* address(int rank, std::int64_t token, T* in_inbox,
                                               T* in_outbox, std::int64_t width) const {
    const int own = peers.geometry.rank;
    if (by_messages() && rank != own) return in_outbox + (place_of(rank, token) * width);
    return peers.on(rank, in_inbox + (place_of(own, token) * width));
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE int places() const {
    return peers.geometry.ranks * inbox.tokens;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int place_of(int rank, std::int64_t token) const {
    return (rank * inbox.tokens) + static_cast<int>(token);
  }

  /// Of one of this rank's picks; -1 if it is skipped, or there is none.
  [[nodiscard]] EVENMOE_HOST_DEVICE int expert_of(std::int64_t token, int pick) const {
    if (token >= request.tokens || pick >= peers.geometry.top_k) return -1;
    const std::int64_t id = request.ids.integer_at(request.ids.offset(token, pick));
    return id < 0 || id >= peers.geometry.experts ? -1 : static_cast<int>(id);
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int rank_of(std::int64_t token, int pick) const {
    const int expert = expert_of(token, pick);
    return expert < 0 ? -1 : expert / peers.geometry.local_experts;
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE float weight_of(std::int64_t token, int pick) const {
    const Matrix& weights = request.weights;
    return read_float(weights.data, weights.dtype, weights.offset(token, pick));
  }
};

/// Writes each token to the ranks that it picks, and tells every rank of every pick. Over symmetric
/// memory it then waits until all have done so, and fills own_ids: with -1 if that has failed.
struct SendTokensJob : LatencyJob {
  /// One rank's entry for one slot, for an index below places() * K.
  EVENMOE_HOST_DEVICE void tell(int index) const {
    const Geometry& geometry = peers.geometry;
    const int top_k = geometry.top_k;
    const int rank = index / top_k / inbox.tokens;
    const int token = index / top_k % inbox.tokens;
    const int pick = index % top_k;
    const int expert = expert_of(token, pick);
    const bool picked = geometry.is_home(rank, expert);
    address(rank, token, inbox.ids, outbox.ids, top_k)[pick] =
        picked ? expert - geometry.first_expert(rank) : -1;
    if (picked)
      address(rank, token, inbox.weights, outbox.weights, top_k)[pick] = weight_of(token, pick);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE std::byte* target(int rank, std::int64_t token) const {
    return address(rank, token, inbox.rows.data, outbox.rows, inbox.rows.stride);
  }
};

/// Sums each received token's results for its own rank, as a LocalReduceJob would: a single row
/// goes without its weight. Over symmetric memory it then waits until all have done so.
struct ReturnRowsJob : LatencyJob {
  [[nodiscard]] EVENMOE_HOST_DEVICE std::byte* target(std::int64_t place) const {
    return address(static_cast<int>(place / inbox.tokens), place % inbox.tokens,
                   inbox.returned.data, outbox.rows, inbox.returned.stride);
  }
};

/// Sums what was returned, as a GatherJob would. If a wait has failed on a GPU, it writes NaN.
struct SumReturnedJob : LatencyJob {};

}  // namespace evenmoe::detail
