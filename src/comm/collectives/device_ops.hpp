// What collectives need of one device: memory, copies, reductions and events.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>

#include "core/portability.hpp"
#include "evenmoe/collective.hpp"

namespace evenmoe::detail {

/// Packs `rows` runs of `bytes`. Either end may be host memory.
struct CopyJob {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t bytes = 0;
  std::size_t rows = 1;
  std::size_t from_stride = 0;
};

/// Elementwise, over `count` terms that lie back to back, but for this rank's own.
struct ReduceJob {
  std::byte* out = nullptr;  ///< May be `own`.
  const std::byte* terms = nullptr;
  const std::byte* own = nullptr;
  std::int64_t elements = 0;
  int count = 0;
  int own_index = 0;
  DType dtype = DType::kFloat32;
  comm::ReduceOp op = comm::ReduceOp::kSum;

  template <class T>
  [[nodiscard]] EVENMOE_HOST_DEVICE const T* term(int index) const {
    return index == own_index ? reinterpret_cast<const T*>(own)
                              : reinterpret_cast<const T*>(terms) + (index * elements);
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE float combine(float so_far, float next) const {
    const bool is_nan = next != next;  // NOLINT(misc-redundant-expression)
    switch (op) {
      case comm::ReduceOp::kProduct: return so_far * next;
      case comm::ReduceOp::kMin: return next < so_far || is_nan ? next : so_far;
      case comm::ReduceOp::kMax: return next > so_far || is_nan ? next : so_far;
      default: return so_far + next;
    }
  }

  [[nodiscard]] EVENMOE_HOST_DEVICE std::int64_t combine(std::int64_t so_far,
                                                         std::int64_t next) const {
    const auto wrapping = static_cast<std::uint64_t>(so_far);
    switch (op) {
      case comm::ReduceOp::kProduct: return static_cast<std::int64_t>(wrapping * next);
      case comm::ReduceOp::kMin: return next < so_far ? next : so_far;
      case comm::ReduceOp::kMax: return next > so_far ? next : so_far;
      case comm::ReduceOp::kAnd: return so_far & next;
      case comm::ReduceOp::kOr: return so_far | next;
      case comm::ReduceOp::kXor: return so_far ^ next;
      default: return static_cast<std::int64_t>(wrapping + next);
    }
  }

  template <class Value>
  [[nodiscard]] EVENMOE_HOST_DEVICE Value finish(Value reduced) const {
    return op == comm::ReduceOp::kAvg ? reduced / static_cast<Value>(count) : reduced;
  }
};

/// What elements of type T are reduced in.
template <class T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, std::int64_t, float>;

/// Whether a point in a stream has been passed. Any thread may ask; it never waits.
using EventQuery = std::function<bool()>;

class DeviceOps {
 public:
  DeviceOps() = default;
  DeviceOps(const DeviceOps&) = delete;
  DeviceOps& operator=(const DeviceOps&) = delete;
  virtual ~DeviceOps() = default;

  /// Zeros.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(std::size_t bytes) const = 0;
  /// Zeros on the host, which a queued copy reads or writes only when it runs.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate_on_host(std::size_t bytes) const = 0;

  virtual void run(const CopyJob& job, Stream stream) const = 0;
  virtual void run(const ReduceJob& job, Stream stream) const = 0;

  [[nodiscard]] virtual EventQuery record_event(Stream stream) const = 0;
  /// For a thread of our own, so that its questions break no other thread's graph capture.
  virtual void adopt_thread() const {}
  virtual void synchronize(Stream stream) const = 0;
  [[nodiscard]] virtual bool capturing(Stream stream) const = 0;
};

/// Throws kUnavailable if there is no such device.
std::shared_ptr<const DeviceOps> make_device_ops(Device device);
std::shared_ptr<const DeviceOps> make_cuda_ops(int index);

}  // namespace evenmoe::detail
