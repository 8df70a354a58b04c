// The strategy for throughput over symmetric memory.
//
//   plan      sort, send counts | balance, assign | collect
//   dispatch  send rows and fill slots | duplicate
//   combine   reduce locally | gather
//   reduce    | add |
//
// Each | is a barrier among the ranks, by one block, so no kernel needs its whole grid resident and
// a busy GPU holds nothing up. The layer's transfers run beside its products (core/overlap.hpp):
//
//   transfers  send | send | send | replicas |              gather     gather     | gather
//   products          gate+up . . . . . . . . . . down, slab 0   slab 1     slab 2
//
// The dispatch goes in stages of rows (delivery.hpp). The combine goes in slabs of columns, since a
// token's sum needs rows from all over the Layout. Neither changes a bit of the result.
#include <algorithm>

#include "core/math.hpp"
#include "ep/symmetric/transport.hpp"

namespace evenmoe::detail {
namespace {

/// Below this many bytes on the busiest rank, further barriers take as long as the rows.
constexpr std::int64_t kMinStagedBytes = 32 << 20;
/// A slab costs three launches and a last wave of tiles, which these bytes for each SM make up for.
constexpr std::int64_t kMinSlabBytesPerSm = 360 << 10;
/// No SM is faster, in flops a nanosecond. So a gather gives up before the product beside it ends.
constexpr double kMaxSmRate = 1e4;

class ThroughputExchange final : public Exchange {
 public:
  explicit ThroughputExchange(SymmetricTransport& base) : Exchange(base), symmetric_(base) {}

  std::uint64_t plan(const PlanRequest& request, Stream stream) override {
    Planning job = start_planning(request, stream);
    if (request.layout.row_slot == nullptr) job.primary_row = nullptr;
    symmetric_.run_with_barrier(BalanceJob{job}, stream);
    transport.run(AssignJob{job}, stream);
    transport.barrier(stream);
    transport.run(CollectJob{job}, stream);
    deliveries_ = 0;
    return 0;
  }

  void dispatch(const DispatchRequest& request, const Replicas& replicas, Stream stream) override {
    const SendJob job = start_sending(request, replicas, stream);
    transport.run(job, stream);
    transport.barrier(stream);
    transport.run(DuplicateJob{job}, stream);
  }

  void combine(const CombineRequest& request, Stream stream) override {
    const Combining job = combining(request, transport.peers());
    finish_combining(job, 0, job.whole_rows(), stream);
  }

  [[nodiscard]] std::int32_t* primary_rows() const override {
    return transport.planning().primary_row;
  }

  [[nodiscard]] bool overlaps_on(Stream stream) const override {
    return symmetric_.sms_to_overlap_on(stream) > 0;
  }

  Overlap deliver(const DispatchRequest& request, const Replicas& replicas, bool overlaps,
                  Stream stream) override {
    DeliverJob job{start_sending(request, replicas, stream)};
    job.progress = transport.planning().progress;
    job.index = deliveries_++;
    job.min_staged_rows = min_staged_rows();
    job.overlapped = overlaps && overlaps_on(stream);
    symmetric_.run_with_barrier(job, stream);
    if (!job.overlapped) return {};
    return {.with_transfer = true, .arrived_rows = &job.counters().arrived_rows};
  }

  void multiply_and_combine(const Product& product, const Overlap& overlap,
                            const CombineRequest& request, Stream stream) override {
    const Combining job = combining(request, transport.peers());
    const int width = transport.config.options.hidden;
    const int element = size_of(request.out.dtype);
    const int sms = product.overlaps ? symmetric_.sms_to_overlap_on(stream) : 0;
    // Pairs of blocks take two tiles side by side. Where nothing overlaps, any vector will do.
    const int unit = sms == 0 ? 16 : Columns::kUnit * (width > 2 * Columns::kUnit ? 2 : 1);
    const int units = ceil_div(width, unit);
    const int slabs = std::min(units, slabs_for(job, sms));
    // The last, which nothing hides, is the narrowest.
    const auto start_of = [&](int slab) {
      return std::min(ceil_div(units * slab, slabs) * unit, width);
    };

    if (sms == 0) product.run(overlap, {});
    for (int index = 0; index < slabs; ++index) {
      const Columns columns{.begin = start_of(index), .end = start_of(index + 1)};
      if (sms > 0) product.run(index == 0 ? overlap : Overlap{.with_transfer = true}, columns);
      const Slab slab{.begin = columns.begin * element, .end = columns.end * element};
      if (index + 1 == slabs) return finish_combining(job, index, slab, stream);
      if (!request.by_pick) transport.run(LocalReduceJob{job, slab}, stream);
      const double next_flops = 2.0 * request.tokens * geometry_.top_k * product.depth *
                                (start_of(index + 2) - columns.end);
      GatherJob gather = gathering(job, index, slab);
      gather.overlapped = sms > 0;
      gather.patience_ns = sms > 0 ? static_cast<std::int64_t>(next_flops / (kMaxSmRate * sms)) : 0;
      transport.run(gather, stream);
    }
  }

  Overlap start_reducing(const Replicas& gradients, bool overlaps, Stream stream) override {
    transport.barrier(stream);
    const AddSlotsJob job{replicating(gradients, slots_of_own_experts(gradients)),
                          overlaps && overlaps_on(stream)};
    transport.run(job, stream);
    return {.with_transfer = job.overlapped};
  }

  void finish_reducing(const Replicas& /*gradients*/, Stream stream) override {
    transport.barrier(stream);
  }

 private:
  /// Fills the slots of any tensors that the job has no room for.
  SendJob start_sending(const DispatchRequest& request, const Replicas& replicas, Stream stream) {
    Replicas fused = replicas;
    if (replicas.tensors.size() > Replicating::kMaxTensors) {
      Replicas rest = replicas;
      fused.tensors = replicas.tensors.last(Replicating::kMaxTensors);  // The large ones.
      rest.tensors = replicas.tensors.first(replicas.tensors.size() - fused.tensors.size());
      fill_slots(rest, stream);
    }
    return {dispatching(request, transport.peers()), replicating(fused, slots_to_fill(fused))};
  }

  /// The ranks agree on it.
  [[nodiscard]] int min_staged_rows() const {
    if (transport.config.overlapping == Overlapping::kAlways) return 0;
    if (!symmetric_.overlap_may_pay()) return INT32_MAX;
    return static_cast<int>(kMinStagedBytes / transport.row_bytes.combined);
  }

  /// This rank's own tokens stand for its rows, of which the host knows nothing.
  [[nodiscard]] int slabs_for(const Combining& job, int sms) const {
    if (transport.config.overlapping == Overlapping::kAlways) return Progress::kMaxSlabs;
    if (sms == 0) return 1;
    const std::int64_t bytes = job.rows.stride * job.request.tokens * geometry_.top_k;
    return static_cast<int>(
        std::clamp<std::int64_t>(bytes / (kMinSlabBytesPerSm * sms), 1, Progress::kMaxSlabs));
  }

  [[nodiscard]] GatherJob gathering(const Combining& job, int index, Slab slab) const {
    return {job, transport.planning().progress, index, slab.end};
  }

  void finish_combining(const Combining& job, int index, Slab last, Stream stream) {
    if (!job.request.by_pick) transport.run(LocalReduceJob{job, last}, stream);
    transport.barrier(stream);
    if (job.request.tokens > 0) transport.run(gathering(job, index, last), stream);
  }

  SymmetricTransport& symmetric_;
  int deliveries_ = 0;  ///< Since the latest plan.
};

}  // namespace

std::unique_ptr<Exchange> make_throughput_exchange(SymmetricTransport& transport) {
  return std::make_unique<ThroughputExchange>(transport);
}

}  // namespace evenmoe::detail
