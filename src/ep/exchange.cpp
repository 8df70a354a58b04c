#include "ep/exchange.hpp"

#include <iterator>

namespace evenmoe::detail {

void Exchange::fill_slots(const Replicas& replicas, Stream stream) {
  run_on_slots<FillSlotsJob>(replicas, slots_to_fill(replicas), stream);
}

void Exchange::push_slots(const Replicas& replicas, Stream stream) {
  transport.barrier(stream);
  run_on_slots<FillSlotsJob>(replicas, slots_of_own_experts(replicas), stream);
  transport.barrier(stream);
}

void Exchange::reduce_slots(const Replicas& gradients, Stream stream) {
  transport.barrier(stream);
  run_on_slots<AddSlotsJob>(gradients, slots_of_own_experts(gradients), stream);
  transport.barrier(stream);
}

void Exchange::clear_own_slots(const Replicas& gradients, Stream stream) const {
  const int rank = geometry_.rank;
  run_on_slots<ClearSlotsJob>(gradients, slots_on(rank, gradients), stream, rank);
}

Planning Exchange::start_planning(const PlanRequest& request, Stream stream) const {
  Planning job = transport.planning();
  job.request = request;
  job.sort.ids = request.ids;
  job.sort.slots = request.tokens * job.sort.top_k;
  job.sort.layout.max_groups = max_groups(job.sort.slots, job.sort.experts);
  if (job.sort.slots > 0) transport.run(job.sort, stream);
  return job;
}

Dispatching Exchange::dispatching(const DispatchRequest& request, const Peers& peers) const {
  const Regions& regions = transport.regions();
  const auto [elements, scales] =
      transport.row_bytes.planes(regions, geometry_.capacity, request.quantized);
  return {.peers = peers,
          .request = request,
          .rows = {elements, scales},
          .row_weights = reinterpret_cast<float*>(regions.weights)};
}

Combining Exchange::combining(const CombineRequest& request, const Peers& peers) const {
  return {.peers = peers,
          .request = request,
          .rows = {.data = transport.regions().rows, .stride = transport.row_bytes.combined},
          .row_weights = reinterpret_cast<float*>(transport.regions().weights)};
}

SlotTable Exchange::slots_of_own_experts(const Replicas& replicas) const {
  return {.experts = replicas.experts_to_copy,
          .entries = geometry_.ranks * geometry_.slots,
          .slots = geometry_.slots,
          .first_expert = geometry_.first_expert(geometry_.rank),
          .expert_count = geometry_.local_experts};
}

SlotTable Exchange::slots_on(int rank, const Replicas& replicas) const {
  return {.experts = replicas.experts_to_copy + (std::ptrdiff_t{rank} * geometry_.slots),
          .entries = geometry_.slots,
          .slots = geometry_.slots,
          .expert_count = geometry_.experts};
}

SlotTable Exchange::slots_to_fill(const Replicas& replicas) const {
  if (replicas.tensors.empty()) return {};
  return replicas.pooled ? slots_of_own_experts(replicas) : slots_on(geometry_.rank, replicas);
}

Replicating Exchange::replicating(const Replicas& replicas, const SlotTable& table,
                                  int first_rank) const {
  Replicating job{.peers = transport.peers(), .table = table};
  for (SlotTensor tensor : replicas.tensors) {
    if (replicas.pooled) tensor.rank_stride = transport.pool().memory.rank_stride;
    tensor.slots.data += (first_rank - (replicas.pooled ? geometry_.rank : 0)) * tensor.rank_stride;
    job.tensors[job.count++] = tensor;
  }
  return job;
}

void poison_outputs(const Exchange& exchange, std::span<const PoisonJob::Output> outputs,
                    Stream stream) {
  const Transport& transport = exchange.transport;
  while (transport.stream_ordered() && !outputs.empty()) {
    PoisonJob job{.peers = transport.peers(),
                  .count = std::min<int>(PoisonJob::kMaxOutputs, static_cast<int>(outputs.size()))};
    std::ranges::copy(outputs.first(job.count), std::begin(job.outputs));
    transport.run(job, stream);
    outputs = outputs.subspan(job.count);
  }
}

}  // namespace evenmoe::detail
