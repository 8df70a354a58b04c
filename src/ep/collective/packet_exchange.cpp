// The strategy over messages: tokens travel as packets (see packets.hpp).
//
//   plan      sort, count | balance, assign, address | the host reads the sizes
//   dispatch  pack |: unpack :
//   combine   : reply |: sum
//   reduce    : for each of an owner's replicas: | add; then :
//
// Each | is one batch, with one message to each other host, and one more for each tensor of a
// replica. Labels travel by themselves only if they are needed before a dispatch has brought them.
//
// Each : is a barrier among the ranks of a host, if there are several. They use each other's memory
// only between two of those, within a call that all have opened. So a call that is dropped has
// touched none, and the rows are a rank's own again when a call returns.
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "ep/collective/replica_messages.hpp"
#include "ep/collective/transport.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {
namespace {

class PacketExchange final : public Exchange {
 public:
  explicit PacketExchange(CollectiveTransport& base)
      : Exchange(base), link_(base), capacity_(static_cast<int>(max_packets(geometry_))) {
    Bootstrap(*link_.config.team, "Buffer", link_.config.options.timeout).step([&] {
      lay_out(Arena({.data = link_.allocate_alone(lay_out(Arena()))}));
    });
  }

  std::uint64_t plan(const PlanRequest& request, Stream stream) override {
    const bool for_layer = request.layout.groups != nullptr;
    if (for_layer && !request.pooled) range_call_ = link_.calls();
    if (request.by_pick) make_room_by_pick();
    const Planning job = start_planning(request, stream);
    link_.run(BalanceJob{job, BalanceJob::Part::kCounting}, stream);
    CountsGather counts(job, link_.on_gpu());
    link_.open_plan(counts, stream);
    counts.deliver();
    link_.run(BalanceJob{job, BalanceJob::Part::kSharing}, stream);
    AssignJob assign{job};
    assign.fanout = nullptr;
    link_.run(assign, stream);

    const std::span table = link_.fetch_slot_table(request.plan.experts_to_copy, stream);
    const std::optional<Route> foreseen = counts.route();
    address(request.plan, request.tokens, foreseen ? &*foreseen : nullptr, request.by_pick, stream);
    planned_table_.assign(table.begin(), table.end());
    latest_ = routes_.add(route_);
    loaded_ = {latest_, link_.epoch()};
    if (for_layer) return latest_;  // Labels say all that the lists of duplicates would.
    fetch_labels(stream);
    link_.host_barrier(stream);  // Planning has cleared the links.
    link_.run(LinkJob{.peers = link_.host_peers(),
                      .labels = received_labels(),
                      .packets = route_.received().count,
                      .next_row = job.next_row,
                      .fanout = job.fanout},
              stream);
    link_.host_barrier(stream);
    link_.run(CollectJob{job}, stream);
    return latest_;
  }

  void dispatch(const DispatchRequest& request, const Replicas& replicas, Stream stream) override {
    load(request.plan, request.tokens, stream);
    const Dispatching job = dispatching(request, link_.host_peers());
    const auto& [elements, scales] = job.rows;
    const PacketFormat format{.elements = elements.stride,
                              .scales = scales.data == nullptr ? 0 : scales.stride,
                              .top_k = geometry_.top_k,
                              .labelled = true};
    if (!replicas.pooled) fill_slots(replicas, stream);
    if (request.tokens > 0) pack(job, format.in(packets_), stream);
    Steps batch = route_.messages(format.in(packets_).elements, Route::Way::kOut);
    if (replicas.pooled)
      add_replicas(batch, geometry_, host_table(replicas, stream), replicas.tensors);
    link_.post(link_.with_host_barrier(std::move(batch)), stream);
    if (replicas.pooled) fill_slots_on_host(replicas, stream);
    unpack(job, format.in(packets_, route_.received().first), stream);
    link_.host_barrier(stream);
  }

  void combine(const CombineRequest& request, Stream stream) override {
    load(request.plan, request.tokens, stream);
    fetch_labels(stream);
    link_.host_barrier(stream);
    const auto [first, count] = route_.received();
    const PacketFormat format{.elements = link_.row_bytes.combined, .top_k = geometry_.top_k};
    Combining job = combining(request, link_.host_peers());
    if (count > 0)
      link_.run(ReplyJob{job, received_labels(), count, format.in(packets_, first)}, stream);
    const Packets replies = format.in(packets_);
    link_.post(link_.with_host_barrier(route_.messages(replies.elements, Route::Way::kBack)),
               stream);
    job.peers = alone();
    if (request.tokens > 0) link_.run(SumRepliesJob{job, addressing_.places, replies}, stream);
  }

  /// Only through a shared range of experts do ranks use each other's memory between steps.
  void barrier(Stream stream) override {
    if (range_call_ == link_.calls()) link_.barrier(stream);
  }

  void fill_slots(const Replicas& replicas, Stream stream) override {
    if (!replicas.pooled) return Exchange::fill_slots(replicas, stream);
    link_.open_call(stream);
    if (replicas.tensors.empty()) return;
    Steps batch;
    add_replicas(batch, geometry_, host_table(replicas, stream), replicas.tensors);
    fill_slots_on_host(replicas, stream);  // The handshake was the first barrier.
    link_.post(link_.with_host_barrier(std::move(batch)), stream);
  }

  void reduce_slots(const Replicas& gradients, Stream stream) override {
    if (!gradients.pooled) return Exchange::reduce_slots(gradients, stream);
    link_.open_call(stream);
    link_.host_barrier(stream);
    const std::vector<SlotTensor> inboxes =
        inboxes_at(link_.pool().inbox(), geometry_, gradients.tensors);
    for (GradientRound& round :
         gradient_rounds(geometry_, host_table(gradients, stream), gradients.tensors, inboxes)) {
      link_.post(std::move(round.batch), stream);
      if (round.entry >= 0) add_slots(gradients, inboxes, round.entry, stream);
    }
    link_.host_barrier(stream);
  }

 private:
  /// Returns the size of the memory.
  std::size_t lay_out(Arena arena) {
    const int top_k = geometry_.top_k;
    const RowBytes& row = link_.row_bytes;
    const auto integers = [&](std::size_t count) { return arena.take<std::int32_t>(count); };
    const PacketFormat wide{row.combined, 0, top_k, true};
    const PacketFormat narrow{row.quantized, row.scales, top_k, true};
    packets_ = arena.take(capacity_ * std::max(wide.bytes(), narrow.bytes()));
    no_duplicates_ = integers(2);
    // The planner's sort is over by then, and has room for more groups.
    addressing_ = {.peers = link_.peers(),
                   .sort = link_.planning().sort,
                   .keys = integers(geometry_.picks),
                   .places = integers(geometry_.picks),
                   .labels = integers(static_cast<std::size_t>(capacity_) * top_k),
                   .sizes = link_.packet_counts()};
    addressing_.peers.geometry = geometry_.among_hosts();
    addressing_.sort.experts = geometry_.hosts();
    addressing_.sort.scratch = integers(sort_scratch_size(geometry_.hosts()));
    addressing_.sort.ids = {
        .data = addressing_.keys, .row_stride = top_k, .column_stride = 1, .dtype = DType::kInt32};
    return arena.bytes();
  }

  /// That may take a larger array, which other buffers never pay for.
  void make_room_by_pick() {
    const std::int64_t packets = max_packets(with_packets_by_pick(geometry_, true));
    if (packets <= capacity_) return;
    Checker("experts", "the buffer", link_.config.options.device)
        .range("K times the picks in flight", packets * geometry_.top_k, 1, kMaxRows);
    capacity_ = static_cast<int>(packets);
    lay_out(Arena({.data = link_.allocate_alone(lay_out(Arena()))}));
    loaded_ = {};
  }

  /// This rank as the only one, with the packets as its rows.
  [[nodiscard]] Peers alone() const {
    Peers peers = link_.peers();
    peers.geometry = geometry_.seen_as(0, 1, capacity_);
    return peers;
  }

  [[nodiscard]] std::int32_t* received_labels() const {
    return addressing_.labels + (route_.received().first * geometry_.top_k);
  }

  /// Makes a plan's places and route the present ones.
  void load(const PlanArrays& plan, int tokens, Stream stream) {
    const std::uint64_t number = plan.number == PlanArrays::kLatest ? latest_ : plan.number;
    const bool loaded = number != 0 && loaded_ == std::pair(number, link_.epoch());
    if (loaded && link_.call_is_open()) return;
    const Route* known = routes_.find(number);
    // A rank that has edited its plan must measure the route, and cannot do that alone.
    if (!link_.open_call(stream, known != nullptr)) known = nullptr;
    if (loaded && known != nullptr) return;
    address(plan, tokens, known, /*by_pick=*/false, stream);
    if (known != nullptr) loaded_ = {number, link_.epoch()};
  }

  /// Unless the route is known, this waits for the device.
  void address(const PlanArrays& plan, int tokens, const Route* known, bool by_pick,
               Stream stream) {
    loaded_ = {};
    Addressing job = addressing_;
    job.dst = plan.dst;
    job.by_pick = by_pick;
    job.sort.slots = tokens * geometry_.top_k;
    job.sort.layout.max_groups = max_groups(job.sort.slots, geometry_.hosts());
    if (tokens > 0) {
      link_.run(KeyJob{job}, stream);
      link_.run(job.sort, stream);
    }
    link_.run(LabelJob{job}, stream);
    route_ = known != nullptr ? *known : link_.measure_route(by_pick, stream);
    has_labels_ = false;
  }

  void fetch_labels(Stream stream) {
    if (std::exchange(has_labels_, true)) return;
    const Plane labels{.data = reinterpret_cast<std::byte*>(addressing_.labels),
                       .stride = geometry_.top_k * std::int64_t{sizeof(std::int32_t)}};
    link_.post(route_.messages(labels, Route::Way::kOut), stream);
  }

  void pack(Dispatching job, const Packets& packets, Stream stream) const {
    const DispatchRequest request = job.request;
    job.peers = alone();
    job.request.plan.dst = addressing_.places;
    job.request.with_weights = false;
    job.rows[0].data = packets.elements.data;
    job.rows[1].data = packets.scales.data;
    link_.run(SendJob{job, {.peers = job.peers}, packets.elements.stride}, stream);
    link_.run(PackMetadataJob{.peers = job.peers,
                              .packets = packets,
                              .places = addressing_.places,
                              .labels = addressing_.labels,
                              .tokens = request.tokens,
                              .weights = request.with_weights ? request.weights : Matrix{}},
              stream);
  }

  /// A label makes every row that it names a primary, which leaves a DuplicateJob only the padding.
  void unpack(Dispatching job, const Packets& packets, Stream stream) {
    DispatchRequest& request = job.request;
    request.plan.dst = received_labels();
    request.plan.dup_counts = no_duplicates_;
    request.tokens = route_.received().count;
    request.sources[0] = packets.elements;
    request.sources[1] = packets.scales;
    request.weights = {.data = packets.weights.data,
                       .row_stride = packets.weights.stride / size_of(DType::kFloat32),
                       .column_stride = 1};
    const bool had_labels = std::exchange(has_labels_, true);
    if (request.tokens > 0) {
      if (!had_labels)
        link_.run(UnpackLabelsJob{job.peers, packets, request.tokens, received_labels()}, stream);
      link_.run(SendJob{job, {.peers = job.peers}}, stream);
    }
    if (request.zero_padding) link_.run(DuplicateJob{job}, stream);
  }

  void fill_slots_on_host(const Replicas& replicas, Stream stream) const {
    if (geometry_.ranks_per_host == 1 || replicas.tensors.empty()) return;
    const int first = geometry_.first_rank_of_host();
    run_on_slots<FillSlotsJob>(replicas,
                               part_of_table(replicas, first * geometry_.slots,
                                             geometry_.ranks_per_host * geometry_.slots),
                               stream, first);
  }

  /// A run of entries, in which this rank acts for its own experts.
  [[nodiscard]] SlotTable part_of_table(const Replicas& replicas, int first, int entries) const {
    SlotTable table = slots_of_own_experts(replicas);
    table.experts += first;
    table.entries = entries;
    return table;
  }

  /// From the inboxes, or straight from the pool of a rank on this host.
  void add_slots(const Replicas& gradients, std::vector<SlotTensor> tensors, int entry,
                 Stream stream) const {
    const int holder = entry / geometry_.slots;
    if (geometry_.shares_a_host(geometry_.rank, holder)) {
      const std::int64_t away = (holder - geometry_.rank) * link_.pool().memory.rank_stride;
      for (std::size_t index = 0; index < tensors.size(); ++index)
        tensors[index].slots.data =
            gradients.tensors[index].slots.row(entry % geometry_.slots) + away;
    }
    run_on_slots<AddSlotsJob>({.tensors = tensors}, part_of_table(gradients, entry, 1), stream);
  }

  /// Unless the table is the latest plan's, this waits for the device.
  std::span<const std::int32_t> host_table(const Replicas& replicas, Stream stream) const {
    if (replicas.planned) return planned_table_;
    const std::span table = link_.fetch_slot_table(replicas.experts_to_copy, stream);
    link_.wait_for_device(stream);
    return table;
  }

  CollectiveTransport& link_;
  int capacity_;  ///< In packets.
  std::byte* packets_ = nullptr;
  std::int32_t* no_duplicates_ = nullptr;
  Addressing addressing_;

  RouteCache routes_{geometry_};
  std::uint64_t latest_ = 0;
  std::vector<std::int32_t> planned_table_;  ///< The latest plan's experts_to_copy.
  /// The plan whose places and route are present, and the epoch: a dropped call gets unequally far.
  std::pair<std::uint64_t, std::uint32_t> loaded_;
  Route route_{geometry_};
  bool has_labels_ = false;       ///< Those of the received packets.
  std::uint64_t range_call_ = 0;  ///< The latest call of the layer on a shared range.
};

}  // namespace

std::unique_ptr<Exchange> make_packet_exchange(CollectiveTransport& transport) {
  return std::make_unique<PacketExchange>(transport);
}

}  // namespace evenmoe::detail
