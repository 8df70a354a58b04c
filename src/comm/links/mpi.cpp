// A team and a link over MPI. Every call is a non-blocking one that is polled, for the deadlines.
#include "evenmoe/mpi.hpp"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"

namespace evenmoe {
namespace detail {
namespace {

using comm::Direction;
using comm::Message;

/// MPI_Finalize would wait for a lost rank without end. Leaving it out makes mpirun end the job.
std::atomic<bool> lost_a_rank = false;

[[noreturn]] void lose(const Error& error) {
  lost_a_rank = true;
  throw Error(error);
}

[[noreturn]] void lose(const std::string& who, double timeout) {
  lose({ErrorCode::kPeerTimeout, concat(who, " did not arrive within ", timeout, " s")});
}

/// Only MPI_THREAD_MULTIPLE takes two calls at once. None of ours waits, so one lock serves.
std::mutex mpi_mutex;

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

/// Why this thread must not call MPI now, if anything.
std::string_view why_unavailable() {
  if (is_finalized()) return "MPI has been finalised";
  int level = MPI_THREAD_SINGLE;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  if (level >= MPI_THREAD_SERIALIZED || is_main != 0) return {};
  return "MPI has less than MPI_THREAD_SERIALIZED, so only the thread that initialised it may call";
}

/// Keeps other threads out of MPI for as long as the result lives.
[[nodiscard]] std::unique_lock<std::mutex> lock_mpi() {
  std::unique_lock lock(mpi_mutex);
  if (const std::string_view reason = why_unavailable(); !reason.empty()) {
    throw Error(ErrorCode::kUnavailable, std::string(reason));
  }
  return lock;
}

/// With the lock.
void check(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  int kind = MPI_ERR_UNKNOWN;  // A code equals its class only in some implementations.
  MPI_Error_string(status, text.data(), &length);
  MPI_Error_class(status, &kind);
  throw Error(kind == MPI_ERR_TRUNCATE ? ErrorCode::kInvalidArgument : ErrorCode::kUnavailable,
              concat(call, " failed: ", text.data()));
}

void initialize() {
  const std::scoped_lock lock(mpi_mutex);
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) return;
  int provided = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "MPI_Init_thread");
  static_cast<void>(std::atexit([] {
    if (!lost_a_rank && !is_finalized()) MPI_Finalize();
  }));
}

bool is_over(MPI_Request& request, MPI_Status* status = MPI_STATUS_IGNORE) {
  const auto lock = lock_mpi();
  int over = 0;
  check(MPI_Test(&request, &over, status), "MPI_Test");
  return over != 0;
}

/// For memory that MPI may still use, since its request never ended. With `mpi_mutex` held.
void leak(std::shared_ptr<void> memory) {
  static auto* const kept = new std::vector<std::shared_ptr<void>>;
  kept->push_back(std::move(memory));
}

/// A send cannot be withdrawn, and a peer that comes late still reads it. So it goes from a copy,
/// which outlives a time-out as the caller's memory does not.
class MpiBatch final : public comm::Batch {
 public:
  explicit MpiBatch(std::shared_ptr<WaitSite> site) : site_(std::move(site)) {}
  MpiBatch(const MpiBatch&) = delete;
  MpiBatch& operator=(const MpiBatch&) = delete;
  /// A receive that has been matched is past cancelling, and gets a moment to end.
  ~MpiBatch() override {
    constexpr double kMoment = 1;
    std::erase_if(parts_, [](const Part& part) { return part.request == MPI_REQUEST_NULL; });
    if (parts_.empty()) return;
    const std::scoped_lock lock(mpi_mutex);
    for (const Part& part : parts_) {
      if (part.copy) leak(part.copy);
    }
    if (!why_unavailable().empty()) return;
    for (Part& part : parts_) {
      if (part.direction == Direction::kReceive) MPI_Cancel(&part.request);
    }
    const Deadline deadline = deadline_after(kMoment);
    for (Part& part : parts_) {
      poll_until(part.direction == Direction::kReceive ? deadline : Deadline(), [&] {
        int over = 0;
        return MPI_Test(&part.request, &over, MPI_STATUS_IGNORE) != MPI_SUCCESS || over != 0;
      });
      if (part.request != MPI_REQUEST_NULL) MPI_Request_free(&part.request);
    }
  }

  /// MPI counts in int, so a large message goes in parts.
  void start(const Message& message, MPI_Comm communicator) {
    constexpr std::size_t kMaxBytes = std::size_t{1} << 30;
    const auto& [direction, peer, tag, data, bytes] = message;
    for (std::size_t offset = 0; offset < bytes; offset += kMaxBytes) {
      const auto count = static_cast<int>(std::min(kMaxBytes, bytes - offset));
      Part& part = parts_.emplace_back(Part{direction, peer, count});
      if (direction == Direction::kSend) {
        part.copy = std::make_shared<std::vector<std::byte>>(data + offset, data + offset + count);
        const auto lock = lock_mpi();
        check(MPI_Isend(part.copy->data(), count, MPI_BYTE, peer, tag, communicator, &part.request),
              "MPI_Isend");
      } else {
        const auto lock = lock_mpi();
        check(MPI_Irecv(data + offset, count, MPI_BYTE, peer, tag, communicator, &part.request),
              "MPI_Irecv");
      }
    }
  }

  void wait(double timeout) override {
    const Deadline deadline = deadline_after(timeout);
    for (Part& part : parts_) {
      MPI_Status status{};
      Stall stall(site_);
      // A diagnosis counts after one more interval, in which the peer's last message may land.
      std::optional<Diagnosis> diagnosis;
      while (!poll_until(next_check(deadline), [&] { return is_over(part.request, &status); })) {
        if (diagnosis) lose(diagnosis->error);
        if (Deadline::clock::now() >= deadline) lose(concat("rank ", part.peer), timeout);
        diagnosis = stall.check({&part.peer, 1});
      }
      if (part.direction == Direction::kSend) continue;
      const auto lock = lock_mpi();
      int count = 0;
      MPI_Get_count(&status, MPI_BYTE, &count);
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
    std::shared_ptr<std::vector<std::byte>> copy = nullptr;
  };

  std::shared_ptr<WaitSite> site_;
  std::vector<Part> parts_;
};

/// Has a communicator of its own, so that its messages match no others.
class MpiLink final : public comm::Link {
 public:
  MpiLink(MPI_Comm parent, double timeout) {
    const auto handle = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
    MPI_Request request = MPI_REQUEST_NULL;
    auto lock = lock_mpi();
    check(MPI_Comm_idup(parent, handle.get(), &request), "MPI_Comm_idup");
    lock.unlock();
    const bool met = poll_until(deadline_after(timeout), [&] { return is_over(request); });
    lock.lock();
    if (!met) {
      leak(handle);
      lose("a rank", timeout);
    }
    communicator_ = *handle;
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(communicator_, &rank_);
    MPI_Comm_size(communicator_, &size_);
  }
  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;
  /// After a time-out, messages to it may still be on their way.
  ~MpiLink() override {
    const std::scoped_lock lock(mpi_mutex);
    if (!lost_a_rank && why_unavailable().empty()) MPI_Comm_free(&communicator_);
  }

  [[nodiscard]] std::string name() const override { return "mpi"; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] MPI_Comm communicator() const { return communicator_; }

  std::unique_ptr<comm::Batch> post(std::span<const Message> messages, Stream /*stream*/) override {
    auto batch = std::make_unique<MpiBatch>(site);
    for (const Message& message : messages) batch->start(message, communicator_);
    return batch;
  }

 private:
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
};

/// A rank that has finished waits in MPI_Finalize, where mpirun sees nothing amiss. So it tells the
/// ranks of each of its teams first. Every notice has its receive from the start.
class ExitNotices {
 public:
  /// Collective. The result says whether a peer has left, and this rank leaves with its last copy.
  static std::function<bool(int)> begin(MPI_Comm parent, double timeout) {
    const auto own = std::make_shared<ExitNotices>(parent, timeout);
    std::vector<std::shared_ptr<ExitNotices>> over;  // Freeing a link takes the lock itself.
    {
      const auto lock = lock_mpi();
      [[maybe_unused]] static const int key = send_all_at_finalize();
      std::erase_if(all(), [&](const std::shared_ptr<ExitNotices>& old) {
        return old->is_over() && over.emplace_back(old) != nullptr;
      });
      own->post(Direction::kReceive);
      all().push_back(own);
    }
    const std::shared_ptr<ExitNotices> stay(own.get(), [own](ExitNotices* /*same*/) {
      const std::scoped_lock lock(mpi_mutex);
      if (may_call()) own->send();
    });
    return [stay](int peer) { return stay->has_left(peer); };
  }

  ExitNotices(MPI_Comm parent, double timeout)
      : link_(parent, timeout), requests_(std::size_t{2} * link_.size(), MPI_REQUEST_NULL) {}

 private:
  // All these but has_left() are called with the lock.

  static std::vector<std::shared_ptr<ExitNotices>>& all() {
    static auto* const instance = new std::vector<std::shared_ptr<ExitNotices>>;
    return *instance;
  }

  /// The program may be in MPI on its main thread, and this one be ours.
  static bool may_call() {
    int level = MPI_THREAD_SINGLE;
    int is_main = 0;
    return !finalizing && !is_finalized() && MPI_Query_thread(&level) == MPI_SUCCESS &&
           MPI_Is_thread_main(&is_main) == MPI_SUCCESS &&
           (level == MPI_THREAD_MULTIPLE || is_main != 0);
  }

  /// MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  static int send_all_at_finalize() {
    const auto send_all = [](MPI_Comm, int, void*, void*) -> int {
      const std::scoped_lock lock(mpi_mutex);
      finalizing = true;
      for (const std::shared_ptr<ExitNotices>& team : all()) team->send();
      for (const std::shared_ptr<ExitNotices>& team : all())
        poll_until(Deadline::max(), [&] { return team->is_over(); });
      return MPI_SUCCESS;
    };
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, send_all, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    return key;
  }

  void post(Direction direction) {
    for (int peer = 0; peer < link_.size(); ++peer) {
      if (peer == link_.rank()) continue;
      if (direction == Direction::kReceive) {
        MPI_Irecv(nullptr, 0, MPI_BYTE, peer, 0, link_.communicator(), &requests_[peer]);
      } else {
        MPI_Isend(nullptr, 0, MPI_BYTE, peer, 0, link_.communicator(),
                  &requests_[link_.size() + peer]);
      }
    }
  }

  void send() {
    if (!std::exchange(sent_, true)) post(Direction::kSend);
  }

  bool is_over() {
    int over = 0;
    const auto count = static_cast<int>(requests_.size());
    return sent_ &&
           (MPI_Testall(count, requests_.data(), &over, MPI_STATUSES_IGNORE) != MPI_SUCCESS ||
            over != 0);
  }

  bool has_left(int peer) {
    const std::unique_lock lock(mpi_mutex, std::try_to_lock);
    int over = 0;
    return lock && peer != link_.rank() && may_call() &&
           MPI_Test(&requests_[peer], &over, MPI_STATUS_IGNORE) == MPI_SUCCESS && over != 0;
  }

  static inline bool finalizing = false;

  MpiLink link_;
  std::vector<MPI_Request> requests_;  ///< A receive from each rank, then a send to each.
  bool sent_ = false;
};

class MpiTeam final : public comm::Team {
 public:
  MpiTeam(MPI_Comm parent, const comm::MpiOptions& options)
      : link_(parent, options.timeout), nccl_(options.nccl) {
    board_->has_left = ExitNotices::begin(link_.communicator(), options.timeout);
    link_.site = board_->bootstrap_site();
  }

  [[nodiscard]] int rank() const override { return link_.rank(); }
  [[nodiscard]] int size() const override { return link_.size(); }
  [[nodiscard]] std::shared_ptr<StatusBoard> board() const override { return board_; }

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
  std::shared_ptr<StatusBoard> board_ = std::make_shared<StatusBoard>(link_.rank());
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
    detail::check_timeout(options.timeout);
    detail::initialize();
    auto lock = detail::lock_mpi();
    MPI_Comm parent = options.communicator ? MPI_Comm_f2c(*options.communicator) : MPI_COMM_WORLD;
    if (parent == MPI_COMM_NULL || parent == MPI_Comm{}) {
      refuse("communicator to be one of MPI's", *options.communicator);
    }
    int joins_two_groups = 0;
    MPI_Comm_test_inter(parent, &joins_two_groups);
    if (joins_two_groups != 0) refuse("communicator to hold one group", "an intercommunicator");
    lock.unlock();
    return std::make_shared<detail::MpiTeam>(parent, options);
  });
}

}  // namespace evenmoe
