// Teams, among them one whose all-gather and links call Python. Its users need not hold the GIL.
#include "evenmoe/team.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "arguments.hpp"
#include "comm/bootstrap/status_board.hpp"
#include "core/message.hpp"

namespace evenmoe::python {
namespace {

/// A reference that any thread may drop.
class Held {
 public:
  explicit Held(nb::object object) : object_(object.release()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire lock;
    object_.dec_ref();
  }

  /// Calls use(object) under the GIL.
  template <class Use>
  auto with(Use use) const {
    const nb::gil_scoped_acquire lock;
    try {
      return use(object_);
    } catch (const nb::python_error& error) {
      const bool late = error.matches(PyExc_TimeoutError);
      if (!late && !error.matches(PyExc_ValueError)) throw;
      throw Error(late ? ErrorCode::kPeerTimeout : ErrorCode::kInvalidArgument,
                  nb::str(error.value()).c_str());
    }
  }

 private:
  nb::handle object_;
};

class CallbackBatch final : public comm::Batch {
 public:
  CallbackBatch(nb::object wait, std::shared_ptr<detail::WaitSite> site)
      : wait_(std::move(wait)), site_(std::move(site)) {}

  void wait(double timeout) override {
    wait_.with([&](nb::handle function) { function(timeout, site_); });
  }

 private:
  Held wait_;
  std::shared_ptr<detail::WaitSite> site_;
};

class CallbackLink final : public comm::Link {
 public:
  CallbackLink(const comm::Team& team, Device device, const nb::object& link)
      : rank_(team.rank()),
        size_(team.size()),
        name_(nb::cast<std::string>(link.attr("name"))),
        device_(nb::cast<bool>(link.attr("on_gpu")) ? device : Device::cpu()),
        link_(link) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] Device device() const override { return device_; }

  std::unique_ptr<comm::Batch> post(std::span<const comm::Message> messages,
                                    Stream stream) override {
    return link_.with([&](nb::handle link) -> std::unique_ptr<comm::Batch> {
      nb::list list;
      for (const auto& [direction, peer, tag, data, bytes] : messages) {
        const TensorView view(data, DType::kUInt8, {static_cast<std::int64_t>(bytes)}, device_);
        list.append(nb::make_tuple(direction == comm::Direction::kSend, peer, tag,
                                   to_dlpack(view, nullptr)));
      }
      nb::object wait = link.attr("post")(list, reinterpret_cast<std::uintptr_t>(stream.handle));
      return wait.is_none() ? nullptr : std::make_unique<CallbackBatch>(std::move(wait), site);
    });
  }

  void abort() override {
    if (!nb::is_alive()) return;
    link_.with([](nb::handle link) {
      try {
        link.attr("abort")();
      } catch (nb::python_error& error) {
        error.discard_as_unraisable(link);  // This thread has no caller to tell.
      }
    });
  }

 private:
  int rank_;
  int size_;
  std::string name_;
  Device device_;
  Held link_;
};

/// `gather` takes (own bytes, seconds) to every rank's bytes; with 0 seconds it does not wait, and
/// gives zeros. `connect` takes a device's type and index to a link like those of
/// evenmoe.comm._group_link. A missing peer is a TimeoutError.
class CallbackTeam final : public comm::Team {
 public:
  CallbackTeam(std::shared_ptr<detail::StatusBoard> board, int size, nb::object gather,
               nb::object connect)
      : board_(std::move(board)),
        size_(size),
        gather_(std::move(gather)),
        connect_(std::move(connect)) {}

  [[nodiscard]] int rank() const override { return board_->rank; }
  [[nodiscard]] int size() const override { return size_; }

  [[nodiscard]] std::shared_ptr<detail::StatusBoard> board() const override { return board_; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    gather_.with([&](nb::handle gather) {
      const auto gathered = nb::cast<nb::bytes>(gather(nb::bytes(own.data(), own.size()), timeout));
      if (gathered.size() != all.size()) {
        throw Error(
            ErrorCode::kInvalidArgument,
            detail::concat("all_gather: expected the ranks to send ", all.size(), " bytes, got ",
                           gathered.size(), "; they must make the same calls in the same order"));
      }
      std::copy_n(static_cast<const std::byte*>(gathered.data()), all.size(), all.begin());
    });
  }

  std::shared_ptr<comm::Link> connect(Device device, double /*timeout*/) override {
    return connect_.with([&](nb::handle function) {
      const char* type = device.type == DeviceType::kCuda ? "cuda" : "cpu";
      return std::make_shared<CallbackLink>(*this, device, function(type, device.index));
    });
  }

 private:
  std::shared_ptr<detail::StatusBoard> board_;
  int size_;
  Held gather_;
  Held connect_;
};

std::span<const std::byte> bytes_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

nb::bytes all_gather(comm::Team& team, const nb::bytes& own, double timeout) {
  const std::span sent = bytes_of(own);
  std::vector<std::byte> all(sent.size() * team.size());
  {
    const nb::gil_scoped_release release;
    team.all_gather(sent, all, timeout);
  }
  return nb::bytes(all.data(), all.size());
}

}  // namespace

void bind_team(nb::module_& module) {
  nb::class_<comm::Team>(module, "Team")
      .def_prop_ro("rank", &comm::Team::rank)
      .def_prop_ro("size", &comm::Team::size)
      .def_prop_ro("board", &comm::Team::board)
      .def("all_gather", &all_gather)
      .def("contribute",
           [](comm::Team& self, const nb::bytes& own) { self.contribute(bytes_of(own)); });
  module.def("make_thread_team", &comm::make_thread_team);
  // The board's own pointer, not one that holds its Python object: the core's threads may drop it.
  module.def("make_callback_team",
             [](detail::StatusBoard& board, int size, nb::object gather,
                nb::object connect) -> std::shared_ptr<comm::Team> {
               return std::make_shared<CallbackTeam>(board.shared_from_this(), size,
                                                     std::move(gather), std::move(connect));
             });
  module.attr("default_timeout") = comm::kDefaultTimeout;
  module.attr("max_ranks") = comm::kMaxRanks;
}

}  // namespace evenmoe::python
