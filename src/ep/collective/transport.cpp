// The transport over a communicator: tokens travel as packets (see packets.hpp), and every job
// stays on its own rank.
//
//   plan      sort, count | balance, assign, address | the host reads the sizes
//   dispatch  pack | open
//   combine   reply | sum
//   reduce    for each borrower: | add; then clear
//
// Each | is one batch, with one message to each peer, and one more for each tensor of a replica.
// Every call opens by comparing the ranks' calls (see handshake.hpp): a plan in its first batch.
// Labels travel by themselves only if they are needed before a dispatch has brought them.
#include <algorithm>

#include <optional>
#include <utility>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/collectives/device_ops.hpp"
#include "ep/collective/channel.hpp"
#include "ep/collective/handshake.hpp"
#include "ep/collective/replica_messages.hpp"
#include "ep/collective/routes.hpp"
#include "ep/resources.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {
namespace {

class CollectiveTransport final : public Exchange {
 public:
  CollectiveTransport(comm::Team& team, const std::shared_ptr<WaitSite>& site,
                      const ep::BufferOptions& options, const Geometry& geometry, int local_sms)
      : team_(team),
        options_(options),
        bytes_(options),
        turns_(ring_order(geometry)),
        planning_{.peers = {.geometry = geometry}},
        routes_(geometry) {
    Checker("Buffer", "the buffer", options.device)
        .range("K times the rows in flight", max_packets(geometry) * geometry.top_k, 1, kMaxRows);
    Bootstrap(team, "Buffer", options.timeout).step([&] { prepare(local_sms); });
    channel_.emplace(team, site, options, local_, host_, planning_.peers.control);
    handshake_.emplace(*channel_, *local_, device(), answers_);
  }

  CollectiveTransport(const CollectiveTransport&) = delete;
  CollectiveTransport(CollectiveTransport&&) = delete;
  CollectiveTransport& operator=(const CollectiveTransport&) = delete;
  CollectiveTransport& operator=(CollectiveTransport&&) = delete;
  ~CollectiveTransport() override {
    if (closed_ || resources_.executor->idle()) return;
    resources_.memories.push_back(host_);
    resources_.memories.push_back(handshake_->memory());
    retire(std::move(resources_));
  }

  [[nodiscard]] const Regions& regions() const override { return regions_; }
  [[nodiscard]] const Pool& pool() const override { return pool_; }
  [[nodiscard]] std::size_t memory_bytes() const override { return memory_bytes_; }
  [[nodiscard]] std::shared_ptr<const void> keep_alive() const override {
    return std::make_shared<std::vector<std::shared_ptr<const void>>>(resources_.memories);
  }
  [[nodiscard]] bool capturing(Stream stream) const override { return local_->capturing(stream); }
  [[nodiscard]] bool idle() const override { return resources_.executor->idle(); }
  [[nodiscard]] std::uint64_t plan_number() const override { return latest_; }
  void check_peers() const override { channel_->communicator.check(); }

  /// An inbox for one borrower's gradients follows the pool.
  void grow_pool(PoolSize size) override {
    std::byte* memory = nullptr;
    Bootstrap(team_, "reserve", options_.timeout).step([&] {
      memory = allocate(size.weights + (2 * size.gradients));
    });
    pool_ = {.size = size, .weights = memory, .gradients = memory + size.weights};
  }

  void begin(const Call& call) override {
    planning_.peers.call = call.signature();
    planning_.peers.subject = {.data = call.subject(), .count = call.subject_count()};
    compared_ = false;
    layer_uses_range_ = false;
  }

  void restart(const Reason& reason, bool refused, Stream stream) override {
    loaded_ = 0;  // The ranks got unequally far.
    if (!refused) return;
    const CallHeader answer{.call = {}, .knows_route = false, .reason = reason};
    planning_.peers.subject = {};
    if (queues()) return post_handshake(answer, stream);
    ++handshakes_;
    handshake_->refuse(answer, CountsGather::bytes(geometry(), device()));
  }

  void meet(Stream stream) override {
    if (!compared_) return compare_calls(stream);
    channel_->exchange(stream, [&] { channel_->communicator.barrier(); });
  }

  /// Only through a shared range of experts do ranks see each other's memory.
  void barrier(Stream stream) override {
    if (layer_uses_range_) meet(stream);
  }

  void plan(const PlanRequest& request, Stream stream) override {
    const bool for_layer = request.layout.groups != nullptr;
    layer_uses_range_ = for_layer && !request.pooled;
    const Planning job = planning_for(planning_, request);
    if (job.sort.slots > 0) run(job.sort, stream);
    run(BalanceJob{job, BalanceJob::Part::kCounting}, stream);
    CountsGather counts(job, device());
    exchange_answers({.call = job.peers.call, .knows_route = true, .reason = {}}, counts, stream);
    if (!queues()) compare_answers(stream);
    counts.deliver();
    run(BalanceJob{job, BalanceJob::Part::kSharing}, stream);
    AssignJob assign{job};
    assign.fanout = nullptr;
    run(assign, stream);

    channel_->copy(host_table(), request.plan.experts_to_copy, table_entries(), stream);
    const std::optional<Route> foreseen = counts.route();
    address(request.plan, request.tokens, foreseen ? &*foreseen : nullptr, stream);
    planned_table_.assign(host_table(), host_table() + table_entries());
    loaded_ = latest_ = routes_.add(*route_);
    if (for_layer) return;  // Labels say all that the lists of duplicates would.
    fetch_labels(stream);
    run(LinkJob{.peers = alone(geometry().capacity),
                .labels = opened_labels(),
                .packets = route_->opened().count,
                .next_row = job.next_row,
                .fanout = job.fanout},
        stream);
    run(CollectJob{job}, stream);
  }

  void dispatch(const DispatchRequest& request, const Replicas& replicas, Stream stream) override {
    load(request.plan, request.tokens, stream);
    const auto [elements, scales] = bytes_.planes(regions_, geometry().capacity, request.quantized);
    const Dispatching job{.peers = alone(geometry().capacity),
                          .request = request,
                          .rows = {elements, scales},
                          .row_weights = reinterpret_cast<float*>(regions_.weights)};
    const PacketFormat format{.elements = elements.stride,
                              .scales = scales.data == nullptr ? 0 : scales.stride,
                              .top_k = geometry().top_k,
                              .labelled = true};
    if (!replicas.pooled) fill_slots(replicas, stream);
    if (request.tokens > 0) pack(job, format.in(packets_), stream);
    channel_->exchange(stream, [&] {
      channel_->communicator.all_to_all(turns_,
                                        route_->outward(format.in(packets_).elements, device()));
      if (replicas.pooled) loans_of(replicas, stream).post_replicas(replicas.tensors);
    });
    open(job, format.in(packets_, route_->opened().first), stream);
  }

  void combine(const CombineRequest& request, Stream stream) override {
    load(request.plan, request.tokens, stream);
    fetch_labels(stream);
    const auto [first, count] = route_->opened();
    const PacketFormat format{.elements = bytes_.combined, .top_k = geometry().top_k};
    Combining job{.peers = alone(geometry().capacity),
                  .request = request,
                  .rows = {.data = regions_.rows, .stride = bytes_.combined},
                  .row_weights = reinterpret_cast<float*>(regions_.weights)};
    if (count > 0) run(ReplyJob{job, opened_labels(), count, format.in(packets_, first)}, stream);
    const Packets replies = format.in(packets_);
    all_to_all(route_->homeward(replies.elements, device()), stream);
    job.peers = alone(packet_count_);
    if (request.tokens > 0) run(SumRepliesJob{job, addressing_.places, replies}, stream);
  }

  void copy_rows(CopyRowsJob job, Stream stream) override {
    job.control = planning_.peers.control;
    run(job, stream);
  }

  void poison(PoisonJob job, Stream stream) override {
    job.peers = planning_.peers;
    if (queues()) run(job, stream);
  }

  void fill_slots(const Replicas& replicas, Stream stream) override {
    if (replicas.pooled && !compared_) compare_calls(stream);
    if (replicas.tensors.empty()) return;
    if (!replicas.pooled)
      return run_on_slots<FillSlotsJob>(replicas, own_slots(replicas), 0, stream);
    const ReplicaMessages loans = loans_of(replicas, stream);
    channel_->exchange(stream, [&] { loans.post_replicas(replicas.tensors); });
  }

  void reduce_slots(const Replicas& gradients, Stream stream) override {
    if (gradients.pooled) {
      if (!compared_) compare_calls(stream);
      add_pooled(gradients, stream);
    } else {
      meet(stream);
      run_on_slots<AddSlotsJob>(gradients, gradients.own_experts(geometry()), 0, stream);
      meet(stream);
    }
    run_on_slots<ClearSlotsJob>(gradients, own_slots(gradients), geometry().rank, stream);
  }

  void finish(Stream stream) override { resources_.executor->mark(stream); }
  void synchronize(Stream stream) override { local_->synchronize(stream); }

  void close() override {
    resources_.executor->synchronize_device();
    closed_ = true;
    if (device().type == DeviceType::kCuda) release_retired();
  }

  /// Peers that are still making other calls drop those.
  void part() override {
    for (bool parted = false; !parted;) {
      begin(Call(Call::Operation::kDestroy));
      try {
        compare_calls({});
        parted = true;
      } catch (const DroppedCall&) {  // NOLINT(bugprone-empty-catch): they have been told.
      }
    }
  }

 private:
  [[nodiscard]] const Geometry& geometry() const { return planning_.peers.geometry; }
  [[nodiscard]] Device device() const { return options_.device; }
  /// Whether messages are only queued, so that the host does not know what has come.
  [[nodiscard]] bool queues() const { return channel_->communicator.stream_ordered(); }
  [[nodiscard]] int table_entries() const { return geometry().ranks * geometry().slots; }
  // On the host: the flag of a time-out, the sizes sent and received, and a slot table.
  [[nodiscard]] std::int32_t* host_sizes() const { return host_.get() + 1; }
  [[nodiscard]] std::int32_t* host_table() const { return host_sizes() + (2 * geometry().ranks); }

  [[nodiscard]] std::int32_t* opened_labels() const {
    return addressing_.labels + (route_->opened().first * geometry().top_k);
  }
  [[nodiscard]] SlotTable own_slots(const Replicas& replicas) const {
    return replicas.slots_of(geometry().rank, geometry());
  }

  /// This rank as the only one, with so many rows.
  [[nodiscard]] Peers alone(int rows) const {
    Peers peers = planning_.peers;
    peers.geometry.rank = 0;
    peers.geometry.ranks = 1;
    peers.geometry.capacity = rows;
    return peers;
  }

  void run(const ExchangeJob& job, Stream stream) const { resources_.executor->run(job, stream); }

  void prepare(int local_sms) {
    local_ = make_device_ops(device());
    if (device().type == DeviceType::kCuda) {
      release_retired();
      // No kernel here uses a link. None starts early, or a matmul might overtake the replicas.
      ep::BufferOptions on_device = options_;
      on_device.sms = local_sms > 0 ? local_sms : INT_MAX;
      on_device.overlap_launches = false;
      resources_.executor = make_cuda_executor(on_device, local_sms);
    } else {
      resources_.executor = make_cpu_executor();
    }
    packet_count_ = static_cast<int>(max_packets(geometry()));
    carve(Arena({.data = allocate(carve(Arena()))}));
    host_ = std::reinterpret_pointer_cast<std::int32_t>(local_->allocate_on_host(
        (1 + (2 * geometry().ranks) + table_entries()) * sizeof(std::int32_t)));
  }

  std::byte* allocate(std::size_t bytes) {
    const std::shared_ptr<std::byte> memory = local_->allocate(bytes);
    resources_.memories.push_back(memory);
    memory_bytes_ += bytes;
    return memory.get();
  }

  /// Lays out the memory, and returns its size.
  std::size_t carve(Arena arena) {
    const std::size_t top_k = geometry().top_k;
    const auto integers = [&](std::size_t count) { return arena.take<std::int32_t>(count); };
    planning_.peers.control = arena.take<Control>(1);
    regions_ = carve_regions(arena, bytes_, geometry().capacity);
    const PacketFormat wide{bytes_.combined, 0, geometry().top_k, true};
    const PacketFormat narrow{options_.hidden, bytes_.scales, geometry().top_k, true};
    packets_ = arena.take(packet_count_ * std::max(wide.bytes(), narrow.bytes()));
    carve_planning(planning_, arena);
    no_duplicates_ = integers(2);
    answers_ = arena.take<CallHeader>(geometry().ranks);
    // The planner's sort is over by then, and has room for more groups.
    addressing_ = {.peers = planning_.peers,
                   .sort = planning_.sort,
                   .keys = integers(geometry().picks),
                   .places = integers(geometry().picks),
                   .labels = integers(packet_count_ * top_k),
                   .sizes = integers(2 * turns_.size())};
    addressing_.sort.experts = geometry().ranks;
    addressing_.sort.scratch = integers(sort_scratch_size(geometry().ranks));
    addressing_.sort.ids = {.data = addressing_.keys,
                            .row_stride = geometry().top_k,
                            .column_stride = 1,
                            .dtype = DType::kInt32};
    return arena.bytes();
  }

  void all_to_all(const comm::AllToAllTensors& tensors, Stream stream) {
    channel_->exchange(stream, [&] { channel_->communicator.all_to_all(turns_, tensors); });
  }

  void exchange_answers(const CallHeader& answer, CountsGather& counts, Stream stream) {
    run(HeaderJob{.peers = planning_.peers,
                  .answer = answer,
                  .to = handshake_->own(),
                  .number = ++handshakes_},
        stream);
    handshake_->exchange(stream, [&] { counts.post(channel_->communicator); });
  }

  /// Waits for the device.
  void compare_answers(Stream stream) {
    channel_->await_device(stream);
    all_know_route_ = handshake_->compare();
    compared_ = true;
  }

  /// The messages that a plan posts before its host can know of a difference, with nothing in them.
  void post_handshake(const CallHeader& answer, Stream stream) {
    CountsGather counts(planning_, device());
    exchange_answers(answer, counts, stream);
    if (queues()) exchange_sizes(stream);
  }

  /// Opens a call that does not plan.
  void compare_calls(Stream stream, bool knows_route = true) {
    post_handshake({.call = planning_.peers.call, .knows_route = knows_route, .reason = {}},
                   stream);
    compare_answers(stream);
  }

  /// Makes a plan's places and route the present ones.
  void load(const PlanArrays& plan, int tokens, Stream stream) {
    const std::uint64_t number = plan.number == PlanArrays::kLatest ? latest_ : plan.number;
    const bool loaded = number != 0 && number == loaded_;
    if (loaded && compared_) return;
    const Route* known = routes_.find(number);
    if (!compared_) compare_calls(stream, known != nullptr);
    // A rank that has edited its plan must measure the route, and cannot do that alone.
    if (!all_know_route_) known = nullptr;
    if (loaded && known != nullptr) return;
    address(plan, tokens, known, stream);
    if (known != nullptr) loaded_ = number;
  }

  /// Unless the route is known, this waits for the device.
  void address(const PlanArrays& plan, int tokens, const Route* known, Stream stream) {
    loaded_ = 0;
    Addressing job = addressing_;
    job.dst = plan.dst;
    job.sort.slots = tokens * geometry().top_k;
    job.sort.layout.max_groups = max_groups(job.sort.slots, geometry().ranks);
    if (tokens > 0) {
      run(KeyJob{job}, stream);
      run(job.sort, stream);
    }
    run(LabelJob{job}, stream);
    route_ = known != nullptr ? *known : measure_route(stream);
    has_labels_ = false;
  }

  void fetch_labels(Stream stream) {
    if (std::exchange(has_labels_, true)) return;
    const Plane labels{.data = reinterpret_cast<std::byte*>(addressing_.labels),
                       .stride = geometry().top_k * std::int64_t{sizeof(std::int32_t)}};
    all_to_all(route_->outward(labels, device()), stream);
  }

  void exchange_sizes(Stream stream) {
    const std::size_t ranks = turns_.size();
    const std::vector<std::int64_t> ones(ranks, 1);
    const auto sizes = [&](std::size_t first) {
      return TensorView(addressing_.sizes + first, DType::kInt32, {geometry().ranks}, device());
    };
    all_to_all({sizes(0), ones, sizes(ranks), ones}, stream);
  }

  Route measure_route(Stream stream) {
    const std::size_t ranks = turns_.size();
    exchange_sizes(stream);
    channel_->copy(host_sizes(), addressing_.sizes, 2 * ranks, stream);
    compare_answers(stream);  // A plan that only queues its messages learns of them here.
    return {geometry(), {host_sizes(), ranks}, {host_sizes() + ranks, ranks}};
  }

  void pack(Dispatching job, const Packets& packets, Stream stream) const {
    const DispatchRequest request = job.request;
    job.peers = alone(packet_count_);
    job.request.plan.dst = addressing_.places;
    job.request.with_weights = false;
    job.rows[0].data = packets.elements.data;
    job.rows[1].data = packets.scales.data;
    run(SendJob{job, {.peers = job.peers}, packets.elements.stride}, stream);
    run(PackMetadataJob{.peers = job.peers,
                        .packets = packets,
                        .places = addressing_.places,
                        .labels = addressing_.labels,
                        .tokens = request.tokens,
                        .weights = request.with_weights ? request.weights : Matrix{}},
        stream);
  }

  /// A label makes every row that it names a primary, so only the padding is left to a
  /// DuplicateJob.
  void open(Dispatching job, const Packets& packets, Stream stream) {
    DispatchRequest& request = job.request;
    request.plan.dst = opened_labels();
    request.plan.dup_counts = no_duplicates_;
    request.tokens = route_->opened().count;
    request.sources[0] = packets.elements;
    request.sources[1] = packets.scales;
    request.weights = {.data = packets.weights.data,
                       .row_stride = packets.weights.stride / size_of(DType::kFloat32),
                       .column_stride = 1};
    const bool had_labels = std::exchange(has_labels_, true);
    if (request.tokens > 0) {
      if (!had_labels)
        run(UnpackLabelsJob{job.peers, packets, request.tokens, opened_labels()}, stream);
      run(SendJob{job, {.peers = job.peers}}, stream);
    }
    if (request.zero_padding) run(DuplicateJob{job}, stream);
  }

  /// Unless the table is the latest plan's, this waits for the device.
  ReplicaMessages loans_of(const Replicas& replicas, Stream stream) {
    if (replicas.planned) return {channel_->communicator, device(), geometry(), planned_table_};
    channel_->copy(host_table(), replicas.experts_to_copy, table_entries(), stream);
    channel_->await_device(stream);
    return {channel_->communicator,
            device(),
            geometry(),
            {host_table(), host_table() + table_entries()}};
  }

  void add_pooled(const Replicas& gradients, Stream stream) {
    const ReplicaMessages loans = loans_of(gradients, stream);
    std::vector inboxes(gradients.tensors.begin(), gradients.tensors.end());
    for (SlotTensor& tensor : inboxes) tensor.slots.data += pool_.size.gradients;
    for (const ReplicaMessages::Round& round : loans.rounds()) {
      channel_->exchange(stream, [&] { loans.post_gradients(round, gradients.tensors, inboxes); });
      if (round.borrower < 0) continue;
      SlotTable borrowed = gradients.slots_of(round.borrower, geometry());
      borrowed.first_expert = geometry().first_expert(geometry().rank);
      borrowed.expert_count = geometry().local_experts;
      run_on_slots<AddSlotsJob>({.tensors = inboxes}, borrowed, 0, stream);
    }
  }

  /// `first_rank` owns the table's first entry. The pool's tensors have no stride between ranks.
  template <class Job>
  void run_on_slots(const Replicas& replicas, const SlotTable& table, int first_rank,
                    Stream stream) const {
    in_batches(replicas, [&](const Replicas& batch) {
      Job job{{.peers = planning_.peers, .table = table}};
      for (SlotTensor tensor : batch.tensors) {
        tensor.slots.data += first_rank * tensor.rank_stride;
        job.tensors[job.count++] = tensor;
      }
      run(job, stream);
    });
  }

  comm::Team& team_;
  ep::BufferOptions options_;
  RowBytes bytes_;
  std::vector<int> turns_;
  std::shared_ptr<const DeviceOps> local_;
  Resources resources_;
  std::shared_ptr<std::int32_t> host_;
  std::size_t memory_bytes_ = 0;

  Planning planning_;
  Addressing addressing_;
  Regions regions_;
  std::byte* packets_ = nullptr;
  int packet_count_ = 0;
  std::int32_t* no_duplicates_ = nullptr;
  CallHeader* answers_ = nullptr;
  Pool pool_;

  Routes routes_;
  std::uint64_t latest_ = 0;
  std::vector<std::int32_t> planned_table_;  ///< The latest plan's experts_to_copy.
  std::uint64_t loaded_ = 0;                 ///< Whose places and route are present.
  std::optional<Route> route_;
  bool has_labels_ = false;  ///< Those of the packets that this rank opens.
  bool layer_uses_range_ = false;
  bool compared_ = false;  ///< The ranks are known to be in the same call.
  std::uint32_t handshakes_ = 0;
  bool all_know_route_ = true;
  bool closed_ = false;
  std::optional<Channel> channel_;  ///< Goes before the memory that it may use.
  std::optional<Handshake> handshake_;
};

}  // namespace

std::unique_ptr<Exchange> make_collective_transport(comm::Team& team,
                                                    const std::shared_ptr<WaitSite>& site,
                                                    const ep::BufferOptions& options,
                                                    const Geometry& geometry, int local_sms) {
  return std::make_unique<CollectiveTransport>(team, site, options, geometry, local_sms);
}

}  // namespace evenmoe::detail
