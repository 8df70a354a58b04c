// Ranks must make their calls in one order, which threads that race do not keep. So a thread that
// finds another in a call is refused, not queued.
#pragma once

#include <atomic>
#include <string_view>
#include <thread>

#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail {

/// An error that need not be reported to the peers: it has been, or it cost them no call.
class ReportedError : public Error {
 public:
  using Error::Error;
};

/// The thread that is using an object, if any.
using User = std::atomic<std::thread::id>;

/// Makes this thread the user, for as long as it exists. These may nest.
class ExclusiveUse {
 public:
  ExclusiveUse(User& user, std::string_view operation, std::string_view object) : user_(user) {
    const std::thread::id own = std::this_thread::get_id();
    if (user.compare_exchange_strong(before_, own) || before_ == own) return;
    throw ReportedError(
        ErrorCode::kInvalidArgument,
        concat(operation, ": expected ", object,
               " to be used by one thread at a time, got a call during another thread's"));
  }
  ExclusiveUse(const ExclusiveUse&) = delete;
  ExclusiveUse& operator=(const ExclusiveUse&) = delete;
  ~ExclusiveUse() { user_.store(before_); }

 private:
  User& user_;
  std::thread::id before_;
};

}  // namespace evenmoe::detail
