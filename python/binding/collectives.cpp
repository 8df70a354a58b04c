// Meshes, descriptors and the communicator. Every call that may reach a link releases the GIL.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "adapt.hpp"
#include "evenmoe/communicator.hpp"

namespace evenmoe::python {
namespace {

using comm::Collective;
using comm::Communicator;
using comm::DeviceMesh;
using comm::PointToPoint;
using Integers = const std::vector<std::int64_t>&;

std::vector<int> narrowed(const Adapter& adapt, std::string_view name, Integers values) {
  std::vector<int> result;
  result.reserve(values.size());
  for (const std::int64_t value : values) result.push_back(adapt.narrow(name, value));
  return result;
}

template <class Value>
std::string text_of(const Value& value) {
  return comm::to_string(value);
}

void bind_mesh(nb::module_& module) {
  static constexpr Adapter kAdapt("DeviceMesh");
  nb::class_<DeviceMesh>(module, "DeviceMesh")
      .def("__init__",
           [](DeviceMesh* self, Integers ranks, Integers shape) {
             new (self)
                 DeviceMesh(narrowed(kAdapt, "ranks", ranks), narrowed(kAdapt, "shape", shape));
           })
      .def_prop_ro("shape", &DeviceMesh::shape)
      .def("coordinates",
           [](const DeviceMesh& self, std::int64_t rank) {
             return self.coordinates(kAdapt.narrow("rank", rank));
           })
      .def("team",
           [](const DeviceMesh& self, std::int64_t rank, std::int64_t axis) {
             return self.team(kAdapt.narrow("rank", rank), kAdapt.narrow("axis", axis));
           })
      .def("__repr__", &text_of<DeviceMesh>);
}

void construct_collective(Collective* self, std::string_view type, Integers team,
                          std::optional<std::int64_t> root, std::optional<std::string_view> op,
                          std::optional<std::int64_t> scattered_axis, bool root_outside) {
  constexpr Adapter kAdapt("Collective");
  comm::CollectiveOptions options{.root_outside = root_outside};
  if (root) options.root = kAdapt.narrow("root", *root);
  if (op) {
    options.op = static_cast<comm::ReduceOp>(
        kAdapt.choice("op", *op, {"sum", "avg", "product", "min", "max", "and", "or", "xor"}));
  }
  if (scattered_axis) options.scattered_axis = kAdapt.narrow("scattered_axis", *scattered_axis);
  const int position = kAdapt.choice("type", type,
                                     {"broadcast", "gather", "allgather", "scatter", "reduce",
                                      "allreduce", "reduce_scatter", "send_recv"});
  new (self) Collective(static_cast<comm::CollectiveType>(position), narrowed(kAdapt, "team", team),
                        options);
}

void bind_descriptors(nb::module_& module) {
  nb::class_<Collective>(module, "Collective")
      .def("__init__", &construct_collective, nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg().none(), nb::arg())
      .def("__repr__", &text_of<Collective>);
  nb::class_<PointToPoint>(module, "PointToPoint")
      .def("__init__",
           [](PointToPoint* self, std::string_view type, std::int64_t peer) {
             constexpr Adapter kAdapt("PointToPoint");
             new (self) PointToPoint{.direction = static_cast<comm::Direction>(
                                         kAdapt.choice("type", type, {"send", "recv"})),
                                     .peer = kAdapt.narrow("peer", peer)};
           })
      .def("__repr__", &text_of<PointToPoint>);
}

comm::CollectiveTensors tensors_of(const Collective& collective, OptionalCapsule input,
                                   OptionalCapsule output) {
  const Adapter adapt(to_string(collective.type()));
  return {.input = adapt.optional_any("input", input),
          .output = adapt.optional_any("output", output)};
}

void bind_posts(nb::class_<Communicator>& type) {
  type.def("workspace_bytes", [](const Communicator& self, const Collective& collective,
                                 OptionalCapsule input, OptionalCapsule output) {
    return self.workspace_bytes(collective, tensors_of(collective, input, output));
  });
  type.def("post", [](Communicator& self, const Collective& collective, OptionalCapsule input,
                      OptionalCapsule output, RawWorkspace workspace, RawStream stream) {
    const comm::CollectiveTensors tensors = tensors_of(collective, input, output);
    const nb::gil_scoped_release unlocked;
    return self.post(collective, tensors, to_workspace(workspace), to_stream(stream));
  });
  type.def("transfer",
           [](Communicator& self, const PointToPoint& transfer, Capsule tensor, RawStream stream) {
             const TensorView view = Adapter("PointToPoint").any("tensor", tensor);
             const nb::gil_scoped_release unlocked;
             return self.post(transfer, view, to_stream(stream));
           });
  type.def("all_to_all", [](Communicator& self, Integers team, Capsule input, Integers input_rows,
                            Capsule output, Integers output_rows, RawStream stream) {
    const Adapter adapt("all_to_all");
    const comm::AllToAllTensors tensors{.input = adapt.any("input", input),
                                        .input_rows = input_rows,
                                        .output = adapt.any("output", output),
                                        .output_rows = output_rows};
    const nb::gil_scoped_release unlocked;
    return self.all_to_all(narrowed(adapt, "team", team), tensors, to_stream(stream));
  });
  type.def(
      "barrier",
      [](Communicator& self, RawStream stream) { return self.barrier(to_stream(stream)); },
      WithoutGil());
  type.def("start_coalescing", &Communicator::start_coalescing);
  type.def("cancel_coalescing", &Communicator::cancel_coalescing);
  type.def(
      "end_coalescing",
      [](Communicator& self, RawStream stream) { return self.end_coalescing(to_stream(stream)); },
      WithoutGil());
}

}  // namespace

void bind_collectives(nb::module_& module) {
  bind_mesh(module);
  bind_descriptors(module);
  nb::class_<comm::Work>(module, "Work")
      .def("__bool__", [](const comm::Work& self) { return static_cast<bool>(self); })
      .def("wait", &comm::Work::wait, WithoutGil());
  nb::class_<Communicator> type(module, "Communicator");
  type.def(nb::new_([](comm::Team& team, std::string_view device, int index, double timeout) {
        const comm::CommunicatorOptions options{
            .device = Adapter("Communicator").device(device, index), .timeout = timeout};
        return make_without_gil<Communicator>(team, options);
      }))
      .def_prop_ro("name", &Communicator::name)
      .def_prop_ro("stream_ordered", &Communicator::stream_ordered);
  bind_posts(type);
}

}  // namespace evenmoe::python
