// The collective transport's communicator, and how a time-out reaches the jobs that are queued.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "comm/collectives/device_ops.hpp"
#include "comm/collectives/progress_engine.hpp"
#include "core/message.hpp"
#include "ep/jobs.hpp"
#include "evenmoe/communicator.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail {

/// Sets a flag before it aborts the link, which lets the GPU's queued work go on.
class FlaggedLink final : public comm::Link {
 public:
  FlaggedLink(std::shared_ptr<comm::Link> link, std::shared_ptr<std::int32_t> aborted)
      : link_(std::move(link)), aborted_(std::move(aborted)) {
    site = link_->site;
  }

  [[nodiscard]] std::string name() const override { return link_->name(); }
  [[nodiscard]] int rank() const override { return link_->rank(); }
  [[nodiscard]] int size() const override { return link_->size(); }
  [[nodiscard]] Device device() const override { return link_->device(); }

  std::unique_ptr<comm::Batch> post(std::span<const comm::Message> messages,
                                    Stream stream) override {
    return link_->post(messages, stream);
  }

  void abort() override {
    std::atomic_ref(*aborted_).store(1);
    link_->abort();
  }

 private:
  std::shared_ptr<comm::Link> link_;
  std::shared_ptr<std::int32_t> aborted_;
};

class Channel {
  comm::CommunicatorOptions options_;
  std::shared_ptr<comm::Link> link_;

 public:
  /// Collective. `aborted` is a zero from DeviceOps::allocate_on_host().
  Channel(comm::Team& team, const std::shared_ptr<WaitSite>& site, const ep::BufferOptions& options,
          std::shared_ptr<const DeviceOps> local, const std::shared_ptr<std::int32_t>& aborted,
          Control* control)
      : options_{.device = options.device, .timeout = options.timeout},
        link_(connect(team, site, options_, aborted)),
        communicator(link_, options_),
        local_(std::move(local)),
        aborted_(aborted.get()),
        control_(control) {}

  [[nodiscard]] comm::Link& link() const { return *link_; }
  [[nodiscard]] double timeout() const { return options_.timeout; }

  /// What `posts` posts is one batch, whose results the stream's later work sees.
  template <class Posts>
  void exchange(Stream stream, Posts posts) {
    communicator.start_coalescing();
    try {
      posts();
    } catch (...) {
      communicator.cancel_coalescing();
      throw;
    }
    const comm::Work work = communicator.end_coalescing(stream);
    if (!communicator.stream_ordered()) return wait_for(work);
    // After an abort the queued jobs go on, and must not trust what has come.
    copy(&control_->failed, aborted_, 1, stream);
  }

  /// Of 32-bit integers, in either direction.
  void copy(void* to, const void* from, std::size_t count, Stream stream) const {
    local_->run(CopyJob{.to = static_cast<std::byte*>(to),
                        .from = static_cast<const std::byte*>(from),
                        .bytes = count * sizeof(std::int32_t)},
                stream);
  }

  void await_device(Stream stream) const {
    local_->synchronize(stream);
    communicator.check();
  }

  comm::Communicator communicator;

 private:
  static std::shared_ptr<comm::Link> connect(comm::Team& team,
                                             const std::shared_ptr<WaitSite>& site,
                                             const comm::CommunicatorOptions& options,
                                             const std::shared_ptr<std::int32_t>& aborted) {
    std::shared_ptr<comm::Link> link = connect_link(team, options, site);
    if (link != nullptr) link = std::make_shared<FlaggedLink>(std::move(link), aborted);
    return link;
  }

  static void wait_for(const comm::Work& work) {
    try {
      work.wait();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalidArgument) throw;
      throw Error(error.code(), concat(error.what(),
                                       "; all ranks must make the same calls, with the same plan, "
                                       "shapes, types, options and frozen parameters"));
    }
  }

  std::shared_ptr<const DeviceOps> local_;
  const std::int32_t* aborted_;
  Control* control_;
};

}  // namespace evenmoe::detail
