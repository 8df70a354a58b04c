// A CUDA driver whose memory is shared host memory. It holds its callers to the real one's rules.
#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <vector>

#include "comm/memory/cuda/driver.hpp"

namespace evenmoe::testing {

inline constexpr std::size_t kGranule = std::size_t{1} << 16;
inline constexpr std::size_t kFabricGranule = 2 * kGranule;
inline constexpr std::size_t kMulticastGranule = 4 * kGranule;

struct FakeMachine {
  int gpus = 4;
  std::set<int> fabric;  ///< Every GPU has the attribute, but only these can allocate.
  bool imex = true;      ///< Without that service, fabric memory can be neither sent nor received.
  bool multicast = false;
  std::set<int> over_pcie;  ///< These have no native atomics with any other GPU.
  unsigned sms = 132;
  unsigned coscheduled = 120;  ///< Of those, what the default split can use.
};

struct FakeRecord {
  std::set<CUmemAllocationHandleType> imported;  ///< Of the handles that were then mapped.
  int bindings = 0;
  int synchronizations = 0;
  std::vector<unsigned> partitions;  ///< SMs of each green context.
  unsigned split_flags = 0;
};

/// Replaces the driver while it exists, and at its end expects that nothing has leaked.
class FakeDriver {
 public:
  explicit FakeDriver(const FakeMachine& machine = {});
  FakeDriver(const FakeDriver&) = delete;
  FakeDriver& operator=(const FakeDriver&) = delete;
  ~FakeDriver();

  [[nodiscard]] FakeRecord record() const;

  /// Makes this thread's `count`-th call from now fail, of those that acquire something.
  static void fail_call(int count);
  /// Whether that call has yet to come.
  static bool failure_pending();

 private:
  std::ptrdiff_t descriptors_;
};

}  // namespace evenmoe::testing
