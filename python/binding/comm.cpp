// Teams, symmetric memory and partitions of a GPU.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "adapt.hpp"
#include "comm/thread_team.hpp"
#include "core/message.hpp"
#include "evenmoe/symmetric.hpp"

namespace evenmoe::python {
namespace {

using Release = nb::call_guard<nb::gil_scoped_release>;

/// Meets through a Python function from (own bytes, seconds) to every rank's bytes, which raises
/// TimeoutError for a missing peer. Its users need not hold the GIL.
class CallbackTeam final : public comm::Team {
 public:
  CallbackTeam(int rank, int size, nb::callable gather)
      : rank_(rank), size_(size), gather_(std::move(gather)) {}
  CallbackTeam(const CallbackTeam&) = delete;
  CallbackTeam(CallbackTeam&&) = delete;
  CallbackTeam& operator=(const CallbackTeam&) = delete;
  CallbackTeam& operator=(CallbackTeam&&) = delete;
  ~CallbackTeam() override {
    const nb::handle function = gather_.release();
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire lock;
    function.dec_ref();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(std::span<const std::byte> own, std::span<std::byte> all,
                  double timeout) override {
    const nb::gil_scoped_acquire lock;
    try {
      const auto gathered =
          nb::cast<nb::bytes>(gather_(nb::bytes(own.data(), own.size()), timeout));
      if (gathered.size() != all.size()) {
        throw Error(
            ErrorCode::kInvalidArgument,
            detail::concat("all_gather: expected the ranks to send ", all.size(), " bytes, got ",
                           gathered.size(), "; they must make the same calls in the same order"));
      }
      std::copy_n(static_cast<const std::byte*>(gathered.data()), all.size(), all.begin());
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TimeoutError)) throw;
      throw Error(ErrorCode::kPeerTimeout, nb::str(error.value()).c_str());
    }
  }

 private:
  int rank_;
  int size_;
  nb::callable gather_;
};

Device to_device(std::string_view operation, std::string_view type, int index) {
  const int position = Adapter(operation).choice("device", type, {"cpu", "cuda"});
  return {.type = static_cast<DeviceType>(position), .index = index};
}

nb::bytes all_gather(comm::Team& team, const nb::bytes& own, double timeout) {
  const std::span sent(static_cast<const std::byte*>(own.data()), own.size());
  std::vector<std::byte> all(sent.size() * team.size());
  {
    const nb::gil_scoped_release release;
    team.all_gather(sent, all, timeout);
  }
  return nb::bytes(all.data(), all.size());
}

void bind_teams(nb::module_& module) {
  nb::class_<comm::Team>(module, "Team")
      .def_prop_ro("rank", &comm::Team::rank)
      .def_prop_ro("size", &comm::Team::size)
      .def("all_gather", &all_gather)
      .def("leave", [](comm::Team& team) {
        if (auto* threads = dynamic_cast<detail::ThreadTeam*>(&team)) threads->leave();
      });
  module.def("make_thread_team", &comm::make_thread_team);
  module.def("make_callback_team",
             [](int rank, int size, nb::callable gather) -> std::shared_ptr<comm::Team> {
               return std::make_shared<CallbackTeam>(rank, size, std::move(gather));
             });
  module.def(
      "partition_gpu",
      [](int index, int parts) {
        std::vector<std::uintptr_t> handles;
        for (const Stream stream : comm::partition_gpu(Device::cuda(index), parts)) {
          handles.push_back(reinterpret_cast<std::uintptr_t>(stream.handle));
        }
        return handles;
      },
      Release());
}

/// Unmapping waits for the GPU, whose kernels may wait for a thread that needs the GIL.
void unmap(const comm::SymmetricMemory* memory) {
  std::optional<nb::gil_scoped_release> release;
  if (nb::is_alive() && PyGILState_Check() != 0) release.emplace();
  delete memory;
}

/// The range as bytes, and its multicast view or None.
nb::tuple symmetric_memory(comm::Team& team, std::string_view type, int index,
                           std::size_t chunk_bytes, std::optional<int> owner,
                           std::size_t local_bytes, bool multicast, double timeout) {
  const comm::SymmetricOptions options{.device = to_device("SymmetricMemory", type, index),
                                       .chunk_bytes = chunk_bytes,
                                       .owner = owner,
                                       .local_bytes = local_bytes,
                                       .multicast = multicast,
                                       .timeout = timeout};
  std::shared_ptr<const comm::SymmetricMemory> memory;
  {
    const nb::gil_scoped_release release;
    memory = {new comm::SymmetricMemory(team, options), unmap};
  }
  const auto tensor = [&](std::byte* data, std::size_t bytes) -> nb::object {
    if (data == nullptr) return nb::none();
    return to_dlpack({data, DType::kUInt8, {static_cast<std::int64_t>(bytes)}, options.device},
                     memory);
  };
  return nb::make_tuple(tensor(memory->data(), memory->bytes()),
                        tensor(memory->multicast_data(), chunk_bytes));
}

void bind_memory(nb::module_& module) {
  module.def(
      "granularity",
      [](std::string_view type, int index) {
        return comm::granularity(to_device("granularity", type, index));
      },
      Release());
  module.def(
      "multicast_granularity",
      [](std::string_view type, int index, int ranks) {
        return comm::multicast_granularity(to_device("multicast_granularity", type, index), ranks);
      },
      Release());
  module.def("symmetric_memory", &symmetric_memory, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.attr("default_timeout") = comm::kDefaultTimeout;
  module.attr("max_ranks") = comm::kMaxRanks;
}

}  // namespace

void bind_comm(nb::module_& module) {
  bind_teams(module);
  bind_memory(module);
}

}  // namespace evenmoe::python
