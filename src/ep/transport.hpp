// What every exchange strategy is built from: this rank's memory, a queue of device jobs, and five
// primitives by which ranks synchronise and fail together. See exchange.hpp for the strategies.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "comm/bootstrap/status_board.hpp"
#include "comm/bootstrap/topology.hpp"
#include "ep/call.hpp"
#include "ep/executor.hpp"

namespace evenmoe::detail {

class Arena;
class LatencyExchange;

/// This rank's part of a buffer.
struct Regions {
  std::byte* rows = nullptr;
  std::byte* scales = nullptr;
  std::byte* weights = nullptr;
};

/// The bytes of one row in each region.
struct RowBytes {
  explicit RowBytes(const ep::BufferOptions& options);

  /// Where a dispatch puts elements and scales. Quantized rows in a wider buffer follow their
  /// scales in the region of rows.
  [[nodiscard]] std::array<Plane, kPlanes> planes(const Regions& regions, std::size_t capacity,
                                                  bool as_fp8) const;

  bool scaled;
  DType combined_type;
  std::int64_t quantized;
  std::int64_t dispatched;
  std::int64_t combined;
  std::int64_t scales;
};

/// Zeroed memory of the same size on every rank. Perhaps only the ranks of a host share it.
struct Allocation {
  std::byte* data = nullptr;
  std::int64_t rank_stride = 0;  ///< Bytes to the next rank's; 0 if ranks cannot address it.
};

enum class PoolHalf : std::uint8_t { kWeights, kGradients };

/// In bytes, of the pool's parts in their order.
struct PoolSizes {
  /// Holds nothing from one call of the layer to the next, which uses it for gradients too.
  std::size_t weights = 0;
  std::size_t gradients = 0;  ///< For Buffer::replica_gradients(), and so zeros between calls.
  std::size_t inbox = 0;      ///< For one replica's gradients, if they come as a message.

  friend bool operator==(const PoolSizes&, const PoolSizes&) = default;
};

/// See ep/pool.hpp.
struct Pool {
  [[nodiscard]] std::size_t bytes(PoolHalf half) const {
    return half == PoolHalf::kGradients ? sizes.gradients : sizes.weights;
  }
  [[nodiscard]] std::byte* data(PoolHalf half) const {
    return memory.data + (half == PoolHalf::kGradients ? sizes.weights : 0);
  }
  [[nodiscard]] std::byte* inbox() const { return memory.data + sizes.weights + sizes.gradients; }

  PoolSizes sizes;
  Allocation memory;
};

/// Whether transfers run beside the layer's products. EVENMOE_OVERLAP sets it.
enum class Overlapping : std::uint8_t {
  kAuto,  ///< Where the batch is large enough for that to pay.
  kOff,
  kAlways,  ///< In stages and slabs, at any size and on any device.
};

/// The ranks have agreed on all that comes before `local_sms`.
struct TransportConfig {
  std::shared_ptr<comm::Team> team;
  std::shared_ptr<WaitSite> site;
  Topology topology;
  ep::BufferOptions options;
  Geometry geometry;
  Overlapping overlapping = Overlapping::kAuto;
  int link_gigabytes = 0;  ///< A second, to which a GPU paces its transfers; 0 for no limit.
  int local_sms = 0;       ///< For the jobs that stay on this rank; 0 means all.
};

class Transport {
 public:
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  /// Waits for no peer.
  virtual ~Transport();

  /// Collective. The memory lasts as long as the transport.
  virtual Allocation allocate(std::string_view operation, std::size_t bytes) = 0;
  /// Later work starts once every rank's earlier work is done. It compares the ranks' calls.
  virtual void barrier(Stream stream) = 0;
  /// Throws if a peer has been lost, and DroppedCall for a call that was dropped in this epoch.
  virtual void check_peers() const = 0;
  /// After close(): waits on the host until all ranks have closed.
  virtual void leave() = 0;
  /// Null unless this buffer has a latency path.
  [[nodiscard]] virtual const LatencyExchange* latency_path() const { return nullptr; }
  /// In a CUDA graph.
  [[nodiscard]] virtual bool can_be_captured() const { return false; }
  /// See PoolSizes::inbox.
  [[nodiscard]] virtual bool pool_has_inbox() const { return false; }

  // Every call is begin(), jobs, and end(), unless it is dropped.
  void begin(const Call& call);
  void run(const ExchangeJob& job, Stream stream) const { executor().run(job, stream); }
  void end(Stream stream) const { executor().record_end(stream); }
  /// Starts the next epoch: after a DroppedCall, or in place of a call that this rank has
  /// `refused`. It waits for no peer.
  void restart(const Reason& reason, bool refused, Stream stream);

  /// Collective. Replaces the pool with a larger one.
  void grow_pool(const PoolSizes& sizes);
  /// Waits for the device.
  void close();

  [[nodiscard]] Executor& executor() const { return *resources_.executor; }
  [[nodiscard]] const Peers& peers() const { return planning_.peers; }
  /// The planner's tables, for no request yet.
  [[nodiscard]] const Planning& planning() const { return planning_; }
  [[nodiscard]] const Regions& regions() const { return regions_; }
  [[nodiscard]] const Pool& pool() const { return pool_; }
  [[nodiscard]] std::size_t memory_bytes() const { return memory_bytes_; }
  [[nodiscard]] std::shared_ptr<const void> keep_alive() const;
  [[nodiscard]] bool on_gpu() const { return config.options.device.type == DeviceType::kCuda; }
  /// Whether waits for peers are only queued, so that the host learns of a failure late.
  [[nodiscard]] bool stream_ordered() const { return stream_ordered_; }
  /// These count the calls begun and the restarts. State that holds for one of either keeps them.
  [[nodiscard]] std::uint64_t calls() const { return calls_; }
  [[nodiscard]] std::uint32_t epoch() const { return epoch_; }

  const TransportConfig config;
  const RowBytes row_bytes;

 protected:
  /// All that queued work may need. It is destroyed from the last to the first.
  struct Resources {
    std::unique_ptr<Executor> executor;
    std::vector<std::shared_ptr<const void>> memories;
    std::shared_ptr<const void> watchdog;
  };

  explicit Transport(TransportConfig agreed);

  /// Tells the peers that this epoch is over. See restart().
  virtual void announce_restart(const Reason& reason, bool refused, Stream stream) = 0;

  void make_executor(const ep::BufferOptions& options);
  /// Collective: allocates the control block, the regions and the planner's tables, and whatever
  /// `take_more` takes.
  void allocate_buffer(const std::function<void(Arena&)>& take_more = {});

  Resources resources_;
  Planning planning_;
  std::atomic<std::size_t> memory_bytes_ = 0;
  bool stream_ordered_ = false;

 private:
  struct Retired;
  static Retired& retired();
  static void release_retired();

  Regions regions_;
  Pool pool_;
  std::uint64_t calls_ = 0;
  std::uint32_t epoch_ = 0;
  bool closed_ = false;
};

}  // namespace evenmoe::detail
