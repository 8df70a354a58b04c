// The strategy for throughput over symmetric memory.
//
//   plan      sort, send counts | balance, assign | collect
//   dispatch  send rows and fill slots | duplicate
//   combine   reduce locally | gather
//   reduce    | add |
//
// Each | is a barrier among the ranks. Only barriers wait, and each is one small block, so no
// kernel needs its whole grid resident and a busy GPU holds nothing up.
#include "ep/symmetric/transport.hpp"

namespace evenmoe::detail {
namespace {

class ThroughputExchange final : public Exchange {
 public:
  explicit ThroughputExchange(SymmetricTransport& base) : Exchange(base), symmetric_(base) {}

  std::uint64_t plan(const PlanRequest& request, Stream stream) override {
    const Planning job = start_planning(request, stream);
    symmetric_.run_with_barrier(BalanceJob{job}, stream);
    transport.run(AssignJob{job}, stream);
    transport.barrier(stream);
    transport.run(CollectJob{job}, stream);
    return 0;
  }

  void dispatch(const DispatchRequest& request, const Replicas& replicas, Stream stream) override {
    const Dispatching job = dispatching(request, transport.peers());
    Replicas fused = replicas;
    if (replicas.tensors.size() > Replicating::kMaxTensors) {
      Replicas rest = replicas;
      fused.tensors = replicas.tensors.last(Replicating::kMaxTensors);  // The large ones.
      rest.tensors = replicas.tensors.first(replicas.tensors.size() - fused.tensors.size());
      fill_slots(rest, stream);
    }
    transport.run(SendJob{job, replicating(fused, slots_to_fill(fused))}, stream);
    transport.barrier(stream);
    transport.run(DuplicateJob{job}, stream);
  }

  void combine(const CombineRequest& request, Stream stream) override {
    const Combining job = combining(request, transport.peers());
    if (!request.by_pick) transport.run(LocalReduceJob{job}, stream);
    transport.barrier(stream);
    if (request.tokens > 0) transport.run(GatherJob{job}, stream);
  }

 private:
  SymmetricTransport& symmetric_;
};

}  // namespace

std::unique_ptr<Exchange> make_throughput_exchange(SymmetricTransport& transport) {
  return std::make_unique<ThroughputExchange>(transport);
}

}  // namespace evenmoe::detail
