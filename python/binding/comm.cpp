// Teams, symmetric memory and partitions of a GPU.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <span>
#include <vector>

#include "adapt.hpp"
#include "callbacks.hpp"
#include "comm/bootstrap/status_board.hpp"
#include "evenmoe/symmetric.hpp"

namespace evenmoe::python {
namespace {

nb::bytes all_gather(comm::Team& team, const nb::bytes& own, double timeout) {
  const std::span sent(static_cast<const std::byte*>(own.data()), own.size());
  std::vector<std::byte> all(sent.size() * team.size());
  {
    const nb::gil_scoped_release release;
    team.all_gather(sent, all, timeout);
  }
  return nb::bytes(all.data(), all.size());
}

void contribute(comm::Team& team, const nb::bytes& own) {
  team.contribute({static_cast<const std::byte*>(own.data()), own.size()});
}

void bind_teams(nb::module_& module) {
  nb::class_<comm::Team>(module, "Team")
      .def_prop_ro("rank", &comm::Team::rank)
      .def_prop_ro("size", &comm::Team::size)
      .def("all_gather", &all_gather)
      .def("contribute", &contribute)
      .def_prop_ro("board", &comm::Team::board);
  module.def("make_thread_team", &comm::make_thread_team);
  // The board's own pointer, not one that holds its Python object: the core's threads may drop it.
  module.def("make_callback_team",
             [](detail::StatusBoard& board, int size, nb::callable gather, nb::callable connect) {
               return make_callback_team(board.shared_from_this(), size, std::move(gather),
                                         std::move(connect));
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
      WithoutGil());
}

/// The range as bytes, and its multicast view or None.
nb::tuple symmetric_memory(comm::Team& team, std::string_view type, int index,
                           std::size_t chunk_bytes, std::optional<int> owner,
                           std::size_t local_bytes, bool multicast, double timeout) {
  const comm::SymmetricOptions options{.device = Adapter("SymmetricMemory").device(type, index),
                                       .chunk_bytes = chunk_bytes,
                                       .owner = owner,
                                       .local_bytes = local_bytes,
                                       .multicast = multicast,
                                       .timeout = timeout};
  const auto memory = make_without_gil<const comm::SymmetricMemory>(team, options);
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
        return comm::granularity(Adapter("granularity").device(type, index));
      },
      WithoutGil());
  module.def(
      "multicast_granularity",
      [](std::string_view type, int index, int ranks) {
        return comm::multicast_granularity(Adapter("multicast_granularity").device(type, index),
                                           ranks);
      },
      WithoutGil());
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
