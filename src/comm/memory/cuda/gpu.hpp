// What one GPU can share, and with which kind of handle.
#pragma once

#include <cstddef>
#include <vector>

#include "comm/memory/cuda/driver.hpp"

namespace evenmoe::detail {

using HandleType = CUmemAllocationHandleType;
inline constexpr HandleType kUnshared = CU_MEM_HANDLE_TYPE_NONE;
inline constexpr HandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
inline constexpr HandleType kByFabric = CU_MEM_HANDLE_TYPE_FABRIC;

/// Instances are immutable and live as long as the process, as does their primary context.
class Gpu {
 public:
  /// Throws kUnavailable if there is no such GPU.
  static const Gpu& at(int index);
  /// For tests: forgets all GPUs and finds them through this table, or the real one if null.
  static void use_driver(const Driver* driver);

  Gpu(const Driver& driver, int index);

  [[nodiscard]] const Driver& driver() const { return driver_; }
  [[nodiscard]] CUdevice device() const { return device_; }
  [[nodiscard]] CUcontext context() const { return context_; }
  [[nodiscard]] CUuuid uuid() const { return uuid_; }
  [[nodiscard]] bool can_share(HandleType type) const;
  /// False for a GPU that this process cannot see: mapping its memory is then the only test.
  [[nodiscard]] bool lacks_atomics_with(const CUuuid& peer) const;

  [[nodiscard]] CUmemAllocationProp allocation(HandleType type) const;
  [[nodiscard]] std::size_t granularity() const;
  [[nodiscard]] std::size_t multicast_granularity(int ranks) const;

 private:
  [[nodiscard]] bool has(CUdevice_attribute attribute) const;
  [[nodiscard]] bool probe_fabric() const;

  const Driver& driver_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUuuid uuid_{};
  std::vector<HandleType> handle_types_;
};

/// Makes a GPU's primary context current for a scope, whatever the thread had, if anything. If that
/// fails, so do the calls in the scope, and they report it.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu)
      : driver_(gpu.driver()), pushed_(driver_.push_context(gpu.context()) == CUDA_SUCCESS) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.pop_context(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_;
};

}  // namespace evenmoe::detail
