#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <string_view>
#include <system_error>
#include <utility>

#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail {

[[noreturn]] inline void throw_errno(std::string_view call) {
  const int number = errno;
  throw Error(ErrorCode::kUnavailable,
              concat(call, " failed: ", std::generic_category().message(number)));
}

/// The kernel's boot id, which tells hosts apart even if they have one name. Empty if unknown.
using HostId = std::array<char, 40>;

inline HostId this_host() {
  HostId id{};
  std::ifstream("/proc/sys/kernel/random/boot_id").getline(id.data(), id.size());
  return id;
}

/// This process's network namespace, or 0 if that is unknown.
inline ino_t this_network() {
  struct stat network{};
  return stat("/proc/self/ns/net", &network) == 0 ? network.st_ino : 0;
}

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  /// Takes the result of `call`, and throws if that is a failure.
  Descriptor(int number, std::string_view call) : number_(number) {
    if (number < 0) throw_errno(call);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(const Descriptor&) = delete;
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

}  // namespace evenmoe::detail
