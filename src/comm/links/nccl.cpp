// A link over NCCL, which is loaded when it is first needed. Its communicator is a non-blocking
// one, so that the calls which wait for peers on the host have deadlines too.
#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"
#include "comm/memory/cuda/release.hpp"
#include "core/backend.hpp"
#include "cuda/common/runtime.hpp"

namespace evenmoe {
namespace detail {
namespace {

void* nccl_function(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Error(ErrorCode::kUnavailable, "libnccl.so.2 could not be loaded");
  void* function = dlsym(library, name);
  if (function == nullptr) throw Error(ErrorCode::kUnavailable, concat("this NCCL has no ", name));
  return function;
}

// NOLINTBEGIN(bugprone-macro-parentheses): `member` is being declared.
#define EVENMOE_NCCL(member, function) \
  decltype(&(function)) member = reinterpret_cast<decltype(&(function))>(nccl_function(#function))
// NOLINTEND(bugprone-macro-parentheses)

struct Nccl {
  EVENMOE_NCCL(unique_id, ncclGetUniqueId);
  EVENMOE_NCCL(init, ncclCommInitRankConfig);
  EVENMOE_NCCL(state, ncclCommGetAsyncError);
  EVENMOE_NCCL(finalize, ncclCommFinalize);
  EVENMOE_NCCL(destroy, ncclCommDestroy);
  EVENMOE_NCCL(abort, ncclCommAbort);
  EVENMOE_NCCL(group_start, ncclGroupStart);
  EVENMOE_NCCL(group_end, ncclGroupEnd);
  EVENMOE_NCCL(send, ncclSend);
  EVENMOE_NCCL(receive, ncclRecv);
  EVENMOE_NCCL(error_text, ncclGetErrorString);
  EVENMOE_NCCL(last_error, ncclGetLastError);
};

#undef EVENMOE_NCCL

const Nccl& nccl() {
  static const Nccl functions;
  return functions;
}

void check(ncclResult_t status, std::string_view call) {
  if (status == ncclSuccess) return;
  throw Error(
      status == ncclRemoteError ? ErrorCode::kPeerTimeout : ErrorCode::kDevice,
      concat(call, " failed: ", nccl().error_text(status), " (", nccl().last_error(nullptr), ")"));
}

class NcclLink final : public comm::Link {
 public:
  NcclLink(const comm::Team& team, Device device, double timeout)
      : rank_(team.rank()), size_(team.size()), device_(device), timeout_(timeout) {}
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;
  /// What this rank has sent may not have left yet, so it gets a moment to.
  ~NcclLink() override {
    constexpr double kMoment = 5;
    if (comm_ == nullptr) return;
    gpu::try_on_device(device_.index, [&] {
      if (captured_) return end_behind_graphs(nccl().destroy);
      const ncclResult_t status = final_status(nccl().finalize(comm_), std::min(timeout_, kMoment));
      (status == ncclSuccess ? nccl().destroy : nccl().abort)(comm_);
    });
  }

  void open(const ncclUniqueId& id) {
    const gpu::DeviceScope scope(device_.index);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    complete(nccl().init(&comm_, size_, id, rank_, &config), "ncclCommInitRankConfig");
  }

  [[nodiscard]] std::string name() const override { return "nccl"; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] Device device() const override { return device_; }

  std::unique_ptr<comm::Batch> post(std::span<const comm::Message> messages,
                                    Stream stream) override {
    const std::scoped_lock lock(mutex_);
    if (comm_ == nullptr) throw Error(ErrorCode::kPeerTimeout, "NCCL was aborted at a failure");
    const gpu::DeviceScope scope(device_.index);
    // NCCL launches from a thread of its own, where the per-thread stream is another one. The
    // legacy stream keeps its order with every thread's.
    auto* const handle =
        stream.handle == cudaStreamPerThread ? nullptr : static_cast<cudaStream_t>(stream.handle);
    cudaStreamCaptureStatus capture{};
    gpu::check(cudaStreamIsCapturing(handle, &capture), "cudaStreamIsCapturing");
    captured_ = captured_ || capture != cudaStreamCaptureStatusNone;
    check(nccl().group_start(), "ncclGroupStart");
    ncclResult_t refusal = ncclSuccess;
    for (const auto& [direction, peer, tag, data, bytes] : messages) {
      const ncclResult_t status = direction == comm::Direction::kSend
                                      ? nccl().send(data, bytes, ncclUint8, peer, comm_, handle)
                                      : nccl().receive(data, bytes, ncclUint8, peer, comm_, handle);
      if (status != ncclSuccess && status != ncclInProgress) refusal = status;
    }
    complete(nccl().group_end(), "ncclGroupEnd");
    check(refusal, "ncclSend or ncclRecv");
    return nullptr;
  }

  void abort() override {
    const std::scoped_lock lock(mutex_);
    gpu::try_on_device(device_.index, [&] { drop(); });
  }

 private:
  /// A call's final status, or ncclInProgress after `seconds`.
  ncclResult_t final_status(ncclResult_t status, double seconds) {
    if (comm_ == nullptr || (status != ncclSuccess && status != ncclInProgress)) return status;
    poll_until(deadline_after(seconds), [&] {
      const ncclResult_t asked = nccl().state(comm_, &status);
      if (asked != ncclSuccess) status = asked;
      return status != ncclInProgress;
    });
    return status;
  }

  void complete(ncclResult_t started, std::string_view call) {
    const ncclResult_t status = final_status(started, timeout_);
    if (status == ncclSuccess) return;
    drop();
    if (status != ncclInProgress) check(status, call);
    throw Error(ErrorCode::kPeerTimeout,
                concat("a rank did not arrive within ", timeout_, " s (in ", call, ")"));
  }

  void drop() {
    if (comm_ != nullptr && captured_) return end_behind_graphs(nccl().abort);
    if (comm_ != nullptr) nccl().abort(comm_);
    comm_ = nullptr;
  }

  /// An abort ends the waits at once, but neither function returns while a graph uses the link.
  void end_behind_graphs(ncclResult_t (*end)(ncclComm_t)) try {
    std::thread([end, comm = std::exchange(comm_, nullptr), index = device_.index] {
      gpu::try_on_device(index, [&] { end(comm); });
    }).detach();
  } catch (const std::system_error& error) {
    throw Error(ErrorCode::kDevice, concat("no thread could end NCCL's link: ", error.what()));
  }

  int rank_;
  int size_;
  Device device_;
  double timeout_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  bool captured_ = false;
};

}  // namespace
}  // namespace detail

std::shared_ptr<comm::Link> comm::make_nccl_link(Team& team, Device device, double timeout) {
  detail::Bootstrap bootstrap(team, "make_nccl_link", detail::timeout_or_default(timeout));
  const std::vector<ncclUniqueId> ids = bootstrap.gather([&] {
    detail::check_timeout(timeout);
    if (device.type != DeviceType::kCuda) {
      throw Error(ErrorCode::kInvalidArgument, "expected device to be a GPU, got cpu");
    }
    static_cast<void>(detail::cuda_backend(device.index));
    const detail::Nccl& functions = detail::nccl();
    ncclUniqueId id{};
    if (team.rank() == 0) detail::check(functions.unique_id(&id), "ncclGetUniqueId");
    return id;
  });
  auto link = std::make_shared<detail::NcclLink>(team, device, timeout);
  bootstrap.conclude([&] { link->open(ids.front()); });
  return link;
}

}  // namespace evenmoe
