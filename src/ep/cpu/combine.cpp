#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/processor.hpp"
#include "cpu/threads.hpp"
#include "ep/cpu/jobs.hpp"

namespace evenmoe::detail::cpu {
namespace {

/// A weighted sum of rows in fp32, from +0 and in the order of add().
class RowSum {
 public:
  void add(const std::byte* row, float weight) {
    terms_.at(count_++) = {.row = row, .weight = weight};
  }

  /// `to` may be one of the rows.
  void store(std::byte* to, std::int64_t bytes, DType dtype) const {
    with_float_type(dtype, [&]<class T>(T) {
      store(reinterpret_cast<T*>(to), bytes / std::int64_t{sizeof(T)});
    });
  }

  /// By a CombineJob's own routine, whose products are fused where the processor can do that.
  void store_as_one_device(std::byte* to, std::int64_t bytes, DType dtype) const {
    constexpr std::int64_t kPieceBytes = 1024;
    const Routines& routines = widest_routines(dtype);
    std::array<std::int32_t, ep::kMaxTopK> order{};
    std::array<float, ep::kMaxTopK> weights{};
    std::iota(order.begin(), order.end(), 0);
    std::ranges::transform(terms_, weights.begin(), &Term::weight);
    for (std::int64_t first = 0; first < bytes; first += kPieceBytes) {
      const std::int64_t piece = std::min(kPieceBytes, bytes - first);
      alignas(float) std::byte pieces[ep::kMaxTopK * kPieceBytes];
      for (int index = 0; index < count_; ++index)
        std::memcpy(&pieces[index * piece], terms_.at(index).row + first, piece);
      routines.combine({.rows = std::data(pieces),
                        .slot_row = order.data(),
                        .weights = {.data = weights.data(), .column_stride = 1},
                        .out = {.data = to + first, .column_stride = 1, .dtype = dtype},
                        .tokens = 1,
                        .top_k = count_,
                        .width = static_cast<int>(piece / size_of(dtype))},
                       0);
    }
  }

  /// The rows that were added start at the slab.
  void finish(const Combining& job, std::int64_t token, Slab slab) const {
    const DType dtype = job.request.out.dtype;
    std::byte* const to = job.out_row(token) + slab.begin;
    if (job.request.by_pick) return store_as_one_device(to, slab.bytes(), dtype);
    store(to, slab.bytes(), dtype);
  }

 private:
  struct Term {
    const std::byte* row;
    float weight;
  };

  template <class T>
  void store(T* to, std::int64_t width) const {
    constexpr std::int64_t kBlock = 512;
    for (std::int64_t first = 0; first < width; first += kBlock) {
      const std::int64_t count = std::min(kBlock, width - first);
      float sums[kBlock];
      std::fill_n(sums, count, 0.0F);
      for (int index = 0; index < count_; ++index) {
        const T* row = reinterpret_cast<const T*>(terms_.at(index).row) + first;
        const float weight = terms_.at(index).weight;
        for (std::int64_t at = 0; at < count; ++at) sums[at] += weight * to_float(row[at]);
      }
      for (std::int64_t at = 0; at < count; ++at) to[first + at] = from_float<T>(sums[at]);
    }
  }

  std::array<Term, ep::kMaxTopK> terms_{};
  int count_ = 0;
};

/// See GatherJob. No product runs meanwhile, so this does not wait at all.
int finished_by_all(const GatherJob& job) {
  Control& control = *job.peers.control;
  const FinishedColumns own{.barriers = control.barriers, .bytes = job.finished_bytes};
  for (int rank = 0; rank < job.peers.geometry.ranks; ++rank)
    std::atomic_ref(*job.notice_on(rank)).store(own, std::memory_order_release);
  int bytes = own.bytes;
  for (int rank = 0; rank < job.peers.geometry.ranks; ++rank) {
    const auto theirs = std::atomic_ref(control.finished[rank]).load(std::memory_order_acquire);
    bytes = std::min(bytes, theirs.bytes_after(own.barriers));
  }
  job.progress->gathered[job.slab] = bytes + 1;
  return bytes;
}

}  // namespace

void run(const LocalReduceJob& job, Stream stream) {
  const PlanArrays& plan = job.request.plan;
  const int threads = team_size(stream, job.rows.stride * plan.dup_counts[1], kBytesPerThread);
  parallel_for(threads, plan.dup_counts[0], [&](std::int64_t index) {
    const Duplicates group = plan.duplicates(index);
    RowSum sum;
    for (int member = 0; member <= std::min(group.count, ep::kMaxTopK - 1); ++member) {
      const int row = plan.member(group, member);
      sum.add(job.rows.row(row) + job.slab.begin,
              job.request.apply_weights ? job.row_weights[row] : 1.0F);
    }
    sum.store(job.rows.row(group.primary) + job.slab.begin, job.slab.bytes(),
              job.request.out.dtype);
  });
}

void run(const GatherJob& job, Stream stream) {
  const Peers& peers = job.peers;
  const CombineRequest& request = job.request;
  const int top_k = peers.geometry.top_k;
  const Slab slab{.begin = job.gathered_before(),
                  .end = job.is_last() ? job.finished_bytes : finished_by_all(job)};
  if (slab.bytes() == 0) return;
  const int threads = team_size(stream, job.rows.stride * request.tokens * top_k, kBytesPerThread);
  parallel_for(threads, request.tokens, [&](std::int64_t token) {
    std::array<Destination, ep::kMaxTopK> picks;
    for (int pick = 0; pick < top_k; ++pick) {
      picks.at(pick) =
          Destination::decode(request.plan.dst[(token * top_k) + pick], peers.geometry);
    }
    RowSum sum;
    for (int pick = 0; pick < top_k; ++pick) {
      const Destination& from = picks.at(pick);
      const float weight = from.rank < 0 || !job.needs_weights()
                               ? 0.0F
                               : peers.on(from.rank, job.row_weights)[from.row];
      if (request.weights_out != nullptr) request.weights_out[(token * top_k) + pick] = weight;
      if (request.by_pick ? from.rank < 0 : !from.primary) continue;
      // A locally reduced row has its weights in it.
      const bool alone =
          request.by_pick || std::ranges::count(picks, from.rank, &Destination::rank) == 1;
      sum.add(peers.on(from.rank, job.rows.row(from.row)) + slab.begin,
              request.apply_weights && alone ? weight : 1.0F);
    }
    sum.finish(job, token, slab);
  });
}

void run(const ReplyJob& job, Stream stream) {
  const Geometry& geometry = job.peers.geometry;
  const int top_k = geometry.top_k;
  const int threads = team_size(stream, job.rows.stride * job.packets * top_k, kBytesPerThread);
  parallel_for(threads, job.packets, [&](std::int64_t packet) {
    RowSum sum;
    int terms = 0;
    const std::byte* last_row = nullptr;
    for (int pick = 0; pick < top_k; ++pick) {
      const Destination from = Destination::decode(job.labels[(packet * top_k) + pick], geometry);
      if (from.rank < 0) continue;
      job.replies.weight(packet, pick) = job.weight(from);
      last_row = job.row(from);
      sum.add(last_row, job.request.apply_weights ? job.weight(from) : 1.0F);
      ++terms;
    }
    if (terms == 1) {
      std::memcpy(job.replies.elements.row(packet), last_row, job.rows.stride);
    } else {
      sum.store(job.replies.elements.row(packet), job.rows.stride, job.request.out.dtype);
    }
  });
}

void run(const SumRepliesJob& job, Stream stream) {
  const CombineRequest& request = job.request;
  const int top_k = job.peers.geometry.top_k;
  const int threads = team_size(stream, job.rows.stride * request.tokens * top_k, kBytesPerThread);
  parallel_for(threads, request.tokens, [&](std::int64_t token) {
    const std::int32_t* places = job.places + (token * top_k);
    RowSum sum;
    for (int pick = 0; pick < top_k; ++pick) {
      const Destination from = Destination::decode(places[pick], job.peers.geometry);
      const float weight = job.needs_weights() ? job.weight(from, pick) : 0.0F;
      if (request.weights_out != nullptr) request.weights_out[(token * top_k) + pick] = weight;
      if (!from.primary) continue;
      const bool alone = std::count(places, places + top_k, ~from.row) == 0;
      sum.add(job.replies.elements.row(from.row), request.apply_weights && alone ? weight : 1.0F);
    }
    sum.finish(job, token, job.whole_rows());
  });
}

void run(const ReturnRowsJob& job, Stream /*stream*/) {
  const LatencyRequest& request = job.request;
  const std::size_t top_k = job.peers.geometry.top_k;
  const auto exists = [](std::int32_t row) { return row >= 0; };
  for (int place = 0; place < job.places(); ++place) {
    const std::span rows(request.slot_row + (place * top_k), top_k);
    const auto terms = std::ranges::count_if(rows, exists);
    if (terms == 0) continue;
    const bool weighs = request.apply_weights && terms > 1;
    RowSum sum;
    for (std::size_t pick = 0; pick < top_k; ++pick) {
      if (!exists(rows[pick])) continue;
      sum.add(request.results.row(rows[pick]),
              weighs ? job.inbox.weights[(place * top_k) + pick] : 1.0F);
    }
    sum.store(job.target(place), request.results.stride, job.inbox.dtype);
  }
  if (!job.by_messages()) arrive_and_wait(job.peers);
}

void run(const SumReturnedJob& job, Stream /*stream*/) {
  const Plane& returned = job.inbox.returned;
  for (int token = 0; token < job.request.tokens; ++token) {
    std::array<int, ep::kMaxTopK> ranks{};
    for (int pick = 0; pick < ep::kMaxTopK; ++pick) ranks.at(pick) = job.rank_of(token, pick);
    RowSum sum;
    for (int pick = 0; pick < ep::kMaxTopK; ++pick) {
      const int rank = ranks.at(pick);
      if (rank < 0 || std::ranges::find(ranks, rank) - ranks.begin() != pick) continue;
      const bool weighs = job.request.apply_weights && std::ranges::count(ranks, rank) == 1;
      sum.add(returned.row(job.place_of(rank, token)), weighs ? job.weight_of(token, pick) : 1.0F);
    }
    sum.store(job.request.out.row(token), returned.stride, job.inbox.dtype);
  }
}

}  // namespace evenmoe::detail::cpu
