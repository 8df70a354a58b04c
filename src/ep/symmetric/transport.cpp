// The transport over symmetric memory: ranks read and write each other's rows directly.
//
//   plan      sort, send counts | balance, assign | collect
//   dispatch  send rows and fill slots | repeat
//   combine   fold | gather
//   reduce    | add | clear
//
// Each | is a barrier among the ranks. Only barriers wait, and each is one small block, so no
// kernel needs its whole grid resident and a busy GPU holds nothing up. Every barrier also compares
// the ranks' calls (see barrier.hpp).
#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/memory/mapping.hpp"
#include "ep/cpu/jobs.hpp"
#include "ep/resources.hpp"
#include "ep/symmetric/watchdog.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/symmetric.hpp"
#include "ops/arena.hpp"

namespace evenmoe::detail {
namespace {

/// Threads that share a GPU can block each other: loading a kernel or freeing memory waits for a
/// peer's barrier, which waits for this rank's. So they also meet on the host, by the same
/// protocol.
struct Gate {
  /// Collective.
  Gate(comm::Team& team, const Peers& on_device, const std::shared_ptr<WaitSite>& site,
       double timeout)
      : chunk(round_up(sizeof(Control), comm::granularity(Device::cpu()))),
        memory(team, {.chunk_bytes = chunk, .timeout = timeout}),
        peers{.geometry = on_device.geometry,
              .rank_stride = static_cast<std::int64_t>(chunk),
              .control = reinterpret_cast<Control*>(memory.data() + (chunk * team.rank())),
              .signals = &signals,
              .timeout_ns = on_device.timeout_ns},
        watchdog(peers, site, timeout) {}

  std::size_t chunk;
  comm::SymmetricMemory memory;
  Signals signals{};
  Peers peers;
  Watchdog watchdog;
};

class SymmetricTransport final : public Exchange {
 public:
  SymmetricTransport(std::shared_ptr<comm::Team> team, const std::shared_ptr<WaitSite>& site,
                     const ep::BufferOptions& options, const Geometry& geometry, int local_sms)
      : team_(std::move(team)), options_(options), bytes_(options) {
    constexpr double kNanoseconds = 1e9;
    const bool cuda = options.device.type == DeviceType::kCuda;
    if (cuda) release_retired();
    // A rank that failed here alone would turn to the collective transport without its peers.
    Bootstrap bootstrap(*team_, "Buffer", options.timeout);
    bootstrap.step([&] {
      resources_.executor = cuda ? make_cuda_executor(options, local_sms) : make_cpu_executor();
      granularity_ = comm::granularity(options.device);
    });
    if (cuda && options.transport == ep::Transport::kAuto)
      require_peer_atomics(bootstrap, options.device.index);
    planning_.peers = {.geometry = geometry,
                       .signals = executor().signals(),
                       .timeout_ns = static_cast<std::uint64_t>(options.timeout * kNanoseconds)};
    const Chunk chunk = allocate(carve(Arena()));
    planning_.peers.rank_stride = chunk.rank_stride;
    carve(Arena({.data = chunk.own}));
    resources_.watchdog = std::make_unique<Watchdog>(peers(), site, options.timeout);
    if (cuda && team_->in_one_process() && shares_device())
      gate_.emplace(*team_, peers(), site, options.timeout);
  }

  SymmetricTransport(const SymmetricTransport&) = delete;
  SymmetricTransport(SymmetricTransport&&) = delete;
  SymmetricTransport& operator=(const SymmetricTransport&) = delete;
  SymmetricTransport& operator=(SymmetricTransport&&) = delete;
  ~SymmetricTransport() override {
    if (!closed_ && !executor().idle()) retire(std::move(resources_));
  }

  [[nodiscard]] const Regions& regions() const override { return regions_; }
  [[nodiscard]] const Pool& pool() const override { return pool_; }
  [[nodiscard]] std::size_t memory_bytes() const override { return memory_bytes_; }
  [[nodiscard]] std::shared_ptr<const void> keep_alive() const override {
    return std::make_shared<std::vector<std::shared_ptr<const void>>>(resources_.memories);
  }
  [[nodiscard]] bool capturing(Stream stream) const override {
    return executor().capturing(stream);
  }

  [[nodiscard]] bool idle() const override { return executor().idle(); }

  void check_peers() const override {
    resources_.watchdog->check(epoch_);
    if (gate_) gate_->watchdog.check(epoch_);
  }

  void grow_pool(PoolSize size) override {
    const Chunk chunk = allocate(size.weights + size.gradients);
    pool_ = {.size = size, .weights = chunk.own, .gradients = chunk.own + size.weights};
    pool_rank_stride_ = chunk.rank_stride;
  }

  void begin(const Call& call) override {
    planning_.peers.call = call.signature();
    planning_.peers.subject = {.data = call.subject(), .count = call.subject_count()};
  }

  void restart(const Reason& reason, bool /*refused*/, Stream stream) override {
    executor().run(RestartJob{peers(), reason}, stream);
    if (gate_) cpu::run(RestartJob{gate_->peers, reason}, {});
    ++epoch_;
  }

  void meet(Stream stream) override { barrier(stream); }
  void barrier(Stream stream) override { wait(BarrierJob{peers()}, stream); }

  void plan(const PlanRequest& request, Stream stream) override {
    const Planning job = planning_for(planning_, request);
    if (job.sort.slots > 0) executor().run(job.sort, stream);
    wait(BalanceJob{job}, stream);
    executor().run(AssignJob{job}, stream);
    barrier(stream);
    executor().run(CollectJob{job}, stream);
  }

  void dispatch(const DispatchRequest& request, const Replicas& replicas, Stream stream) override {
    const auto [elements, scales] = bytes_.planes(regions_, geometry().capacity, request.quantized);
    const Dispatching job{.peers = peers(),
                          .request = request,
                          .rows = {elements, scales},
                          .row_weights = reinterpret_cast<float*>(regions_.weights)};
    executor().run(SendJob{job, slot_job(replicas, slots_to_fill(replicas), 0)}, stream);
    barrier(stream);
    executor().run(DuplicateJob{job}, stream);
  }

  void combine(const CombineRequest& request, Stream stream) override {
    const Combining job{.peers = peers(),
                        .request = request,
                        .rows = {.data = regions_.rows, .stride = bytes_.combined},
                        .row_weights = reinterpret_cast<float*>(regions_.weights)};
    executor().run(LocalReduceJob{job}, stream);
    barrier(stream);
    if (request.tokens > 0) executor().run(GatherJob{job}, stream);
  }

  void copy_rows(CopyRowsJob job, Stream stream) override {
    job.control = peers().control;
    executor().run(job, stream);
  }

  void poison(PoisonJob job, Stream stream) override {
    job.peers = peers();
    executor().run(job, stream);
  }

  void fill_slots(const Replicas& replicas, Stream stream) override {
    run_on_slots<FillSlotsJob>(replicas, slots_to_fill(replicas), 0, stream);
  }

  void reduce_slots(const Replicas& gradients, Stream stream) override {
    barrier(stream);
    run_on_slots<AddSlotsJob>(gradients, gradients.own_experts(geometry()), 0, stream);
    barrier(stream);
    run_on_slots<ClearSlotsJob>(gradients, gradients.slots_of(geometry().rank, geometry()),
                                geometry().rank, stream);
  }

  void finish(Stream stream) override { executor().mark(stream); }
  void synchronize(Stream stream) override { executor().synchronize(stream); }

  void close() override {
    executor().synchronize_device();
    closed_ = true;
    if (options_.device.type == DeviceType::kCuda) release_retired();
  }
  void part() override { team_->all_gather({}, {}, options_.timeout); }

 private:
  struct Chunk {
    std::byte* own;
    std::int64_t rank_stride;
  };

  [[nodiscard]] Executor& executor() const { return *resources_.executor; }
  [[nodiscard]] const Peers& peers() const { return planning_.peers; }
  [[nodiscard]] const Geometry& geometry() const { return planning_.peers.geometry; }

  Chunk allocate(std::size_t bytes) {
    const std::size_t chunk = round_up(std::max<std::size_t>(bytes, 1), granularity_);
    const auto memory = std::make_shared<const comm::SymmetricMemory>(
        *team_, comm::SymmetricOptions{
                    .device = options_.device, .chunk_bytes = chunk, .timeout = options_.timeout});
    resources_.memories.push_back(memory);
    memory_bytes_ += chunk;
    return {.own = memory->data() + (chunk * geometry().rank),
            .rank_stride = static_cast<std::int64_t>(chunk)};
  }

  /// Lays out a chunk, and returns its size.
  std::size_t carve(Arena arena) {
    planning_.peers.control = arena.take<Control>(1);
    regions_ = carve_regions(arena, bytes_, geometry().capacity);
    carve_planning(planning_, arena);
    return arena.bytes();
  }

  [[nodiscard]] bool shares_device() const {
    std::vector<int> devices(team_->size());
    team_->all_gather(std::as_bytes(std::span(&options_.device.index, 1)),
                      std::as_writable_bytes(std::span(devices)), options_.timeout);
    std::ranges::sort(devices);
    return std::ranges::adjacent_find(devices) != devices.end();
  }

  void wait(const ExchangeJob& job, Stream stream) {
    const bool gated = gate_ && !capturing(stream);
    if (gated) pass_gate();
    executor().run(job, stream);
    if (gated) pass_gate();
    if (options_.device.type == DeviceType::kCpu) check_peers();
  }

  void pass_gate() {
    gate_->peers.call = peers().call;
    cpu::arrive_and_wait(gate_->peers);
    gate_->watchdog.check(epoch_);
  }

  /// Owners push into the pool; from a shared range, each rank pulls its own.
  [[nodiscard]] SlotTable slots_to_fill(const Replicas& replicas) const {
    if (replicas.tensors.empty()) return {};
    return replicas.pooled ? replicas.own_experts(geometry())
                           : replicas.slots_of(geometry().rank, geometry());
  }

  /// For up to kMaxTensors. `first_rank` owns the table's first entry.
  [[nodiscard]] Replicating slot_job(const Replicas& replicas, const SlotTable& table,
                                     int first_rank) const {
    Replicating job{.peers = peers(), .table = table};
    for (SlotTensor tensor : replicas.tensors) {
      if (replicas.pooled) tensor.rank_stride = pool_rank_stride_;
      tensor.slots.data +=
          (first_rank - (replicas.pooled ? geometry().rank : 0)) * tensor.rank_stride;
      job.tensors[job.count++] = tensor;
    }
    return job;
  }

  template <class Job>
  void run_on_slots(const Replicas& replicas, const SlotTable& table, int first_rank,
                    Stream stream) {
    in_batches(replicas, [&](const Replicas& batch) {
      executor().run(Job{slot_job(batch, table, first_rank)}, stream);
    });
  }

  std::shared_ptr<comm::Team> team_;
  ep::BufferOptions options_;
  RowBytes bytes_;
  Resources resources_;
  Planning planning_;
  Regions regions_;
  Pool pool_;
  std::int64_t pool_rank_stride_ = 0;
  std::size_t granularity_ = 0;
  std::size_t memory_bytes_ = 0;
  std::optional<Gate> gate_;
  std::uint32_t epoch_ = 0;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Exchange> make_symmetric_transport(std::shared_ptr<comm::Team> team,
                                                   const std::shared_ptr<WaitSite>& site,
                                                   const ep::BufferOptions& options,
                                                   const Geometry& geometry, int local_sms) {
  return std::make_unique<SymmetricTransport>(std::move(team), site, options, geometry, local_sms);
}

}  // namespace evenmoe::detail
