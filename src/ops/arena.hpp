#pragma once

#include <cstddef>
#include <cstdint>

#include "core/math.hpp"
#include "evenmoe/tensor.hpp"

namespace evenmoe::detail {

/// Carves a workspace into aligned arrays. An operation runs the same code over an empty
/// workspace to learn the size, so size and use cannot disagree.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  explicit Arena(Workspace workspace = {}) {
    if (workspace.data == nullptr) return;
    const auto address = reinterpret_cast<std::uintptr_t>(workspace.data);
    base_ = static_cast<std::byte*>(workspace.data) + (round_up(address, kAlignment) - address);
  }

  template <class T = std::byte>
  T* take(std::size_t count) {
    const std::size_t offset = used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  /// What was taken, with room to align any address.
  [[nodiscard]] std::size_t bytes() const { return used_ + kAlignment; }

 private:
  std::byte* base_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace evenmoe::detail
