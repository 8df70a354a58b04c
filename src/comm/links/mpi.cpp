// A team and a link over MPI. Every call is a non-blocking one that is polled, for the deadlines.
#include "evenmoe/mpi.hpp"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "comm/deadline.hpp"
#include "comm/meeting.hpp"

namespace evenmoe {
namespace detail {
namespace {

using comm::Direction;
using comm::Message;

/// MPI_Finalize would wait for a lost rank without end. Leaving it out makes mpirun end the job.
std::atomic<bool> lost_a_rank = false;

[[noreturn]] void lose(const std::string& who, double timeout) {
  lost_a_rank = true;
  throw Error(ErrorCode::kPeerTimeout, concat(who, " did not arrive within ", timeout, " s"));
}

void check(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(status == MPI_ERR_TRUNCATE ? ErrorCode::kInvalidArgument : ErrorCode::kUnavailable,
              concat(call, " failed: ", text.data()));
}

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

void initialize() {
  if (is_finalized()) throw Error(ErrorCode::kUnavailable, "MPI has been finalised");
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) return;
  int provided = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread");
  static_cast<void>(std::atexit([] {
    if (!lost_a_rank && !is_finalized()) MPI_Finalize();
  }));
}

bool is_over(MPI_Request& request, MPI_Status* status = MPI_STATUS_IGNORE) {
  int over = 0;
  check(MPI_Test(&request, &over, status), "MPI_Test");
  return over != 0;
}

class MpiBatch final : public comm::Batch {
 public:
  MpiBatch() = default;
  MpiBatch(const MpiBatch&) = delete;
  MpiBatch(MpiBatch&&) = delete;
  MpiBatch& operator=(const MpiBatch&) = delete;
  MpiBatch& operator=(MpiBatch&&) = delete;
  ~MpiBatch() override {
    for (Part& part : parts_) {
      if (part.request == MPI_REQUEST_NULL || is_finalized()) continue;
      MPI_Cancel(&part.request);
      MPI_Request_free(&part.request);
    }
  }

  /// MPI counts in int, so a large message goes in parts.
  void start(const Message& message, MPI_Comm communicator) {
    constexpr std::size_t kMostBytes = std::size_t{1} << 30;
    const auto& [direction, peer, tag, data, bytes] = message;
    for (std::size_t offset = 0; offset < bytes; offset += kMostBytes) {
      const auto count = static_cast<int>(std::min(kMostBytes, bytes - offset));
      MPI_Request& request = parts_.emplace_back(Part{direction, peer, count}).request;
      if (direction == Direction::kSend) {
        check(MPI_Isend(data + offset, count, MPI_BYTE, peer, tag, communicator, &request),
              "MPI_Isend");
      } else {
        check(MPI_Irecv(data + offset, count, MPI_BYTE, peer, tag, communicator, &request),
              "MPI_Irecv");
      }
    }
  }

  void wait(double timeout) override {
    const Deadline deadline = deadline_after(timeout);
    for (Part& part : parts_) {
      MPI_Status status{};
      if (!poll_until(deadline, [&] { return is_over(part.request, &status); })) {
        lose(concat("rank ", part.peer), timeout);
      }
      int count = part.bytes;
      if (part.direction == Direction::kReceive) MPI_Get_count(&status, MPI_BYTE, &count);
      if (count == part.bytes) continue;
      throw Error(ErrorCode::kInvalidArgument, concat("expected rank ", part.peer, " to post ",
                                                      part.bytes, " bytes, got ", count));
    }
  }

 private:
  struct Part {
    Direction direction;
    int peer;
    int bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  std::vector<Part> parts_;
};

/// Has a communicator of its own, so that its messages match no others.
class MpiLink final : public comm::Link {
 public:
  MpiLink(MPI_Comm parent, double timeout) {
    // MPI may still write the handle after a time-out, so that one is never freed.
    auto handle = std::make_unique<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Comm_idup(parent, handle.get(), &request), "MPI_Comm_idup");
    if (!poll_until(deadline_after(timeout), [&] { return is_over(request); })) {
      std::ignore = handle.release();
      lose("a rank", timeout);
    }
    communicator_ = *handle;
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }
  MpiLink(const MpiLink&) = delete;
  MpiLink(MpiLink&&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;
  MpiLink& operator=(MpiLink&&) = delete;
  /// After a time-out, messages to it may still be on their way.
  ~MpiLink() override {
    if (!lost_a_rank && !is_finalized()) MPI_Comm_free(&communicator_);
  }

  [[nodiscard]] std::string name() const override { return "mpi"; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] MPI_Comm communicator() const { return communicator_; }

  std::unique_ptr<comm::Batch> post(std::span<const Message> messages, Stream /*stream*/) override {
    auto batch = std::make_unique<MpiBatch>();
    for (const Message& message : messages) batch->start(message, communicator_);
    return batch;
  }

 private:
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
};

class MpiTeam final : public comm::Team {
 public:
  MpiTeam(MPI_Comm parent, const comm::MpiOptions& options)
      : link_(parent, options.timeout), nccl_(options.nccl) {}

  [[nodiscard]] int rank() const override { return link_.rank(); }
  [[nodiscard]] int size() const override { return link_.size(); }

  /// Through copies with a byte to spare: no message is empty, and none outlives the caller's data.
  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    if (failure_) std::rethrow_exception(failure_);
    if (all.size() != own.size() * size()) {
      throw Error(ErrorCode::kInvalidArgument,
                  concat("all_gather: expected all to have ", own.size() * size(), " bytes, got ",
                         all.size()));
    }
    const std::size_t bytes = own.size() + 1;
    records_.assign(bytes * size(), {});
    const auto record = [&](int of) { return records_.data() + (of * bytes); };
    std::ranges::copy(own, record(rank()));
    std::vector<Message> messages;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      messages.push_back({Direction::kReceive, peer, 0, record(peer), bytes});
      messages.push_back({Direction::kSend, peer, 0, record(rank()), bytes});
    }
    try {
      link_.post(messages, {})->wait(timeout);
    } catch (const Error&) {
      failure_ = std::current_exception();
      throw;
    }
    for (int of = 0; of < size(); ++of) {
      std::copy_n(record(of), own.size(), all.data() + (of * own.size()));
    }
  }

  std::shared_ptr<comm::Link> connect(Device device, double timeout) override {
    if (device.type == DeviceType::kCuda && nccl_) return make_nccl_link(*this, device, timeout);
    return std::make_shared<MpiLink>(link_.communicator(), timeout);
  }

 private:
  MpiLink link_;
  bool nccl_;
  std::vector<std::byte> records_;
  std::exception_ptr failure_;
};

}  // namespace
}  // namespace detail

std::shared_ptr<comm::Team> comm::make_mpi_team(const MpiOptions& options) {
  return detail::in_operation("make_mpi_team", [&] {
    const auto refuse = [](std::string_view rule, auto got) {
      throw Error(ErrorCode::kInvalidArgument, detail::concat("expected ", rule, ", got ", got));
    };
    if (!std::isfinite(options.timeout) || options.timeout <= 0) {
      refuse("timeout to be positive and finite", options.timeout);
    }
    detail::initialize();
    MPI_Comm parent = options.communicator ? MPI_Comm_f2c(*options.communicator) : MPI_COMM_WORLD;
    if (parent == MPI_COMM_NULL || parent == MPI_Comm{}) {
      refuse("communicator to be one of MPI's", *options.communicator);
    }
    return std::make_shared<detail::MpiTeam>(parent, options);
  });
}

}  // namespace evenmoe
