// Meshes, descriptors and the communicator. Every call that may reach a link releases the GIL.
#include "arguments.hpp"
#include "evenmoe/communicator.hpp"

namespace evenmoe::python {
namespace {

using comm::Collective;
using comm::Communicator;
using comm::DeviceMesh;
using comm::PointToPoint;
using Integers = const std::vector<Int>&;

template <class Value>
std::string text_of(const Value& value) {
  return comm::to_string(value);
}

void bind_mesh(nb::module_& module) {
  nb::class_<DeviceMesh>(module, "DeviceMesh")
      .def("__init__",
           [](DeviceMesh* self, Integers ranks, Integers shape) {
             const Arguments in("DeviceMesh");
             new (self) DeviceMesh(in.narrow("ranks", ranks), in.narrow("shape", shape));
           })
      .def_prop_ro("shape", &DeviceMesh::shape)
      .def("coordinates",
           [](const DeviceMesh& self, Int rank) {
             return self.coordinates(Arguments("DeviceMesh").narrow("rank", rank));
           })
      .def("team",
           [](const DeviceMesh& self, Int rank, Int axis) {
             const Arguments in("DeviceMesh");
             return self.team(in.narrow("rank", rank), in.narrow("axis", axis));
           })
      .def("__repr__", &text_of<DeviceMesh>);
}

void construct_collective(Collective* self, Name type, Integers team, std::optional<Int> root,
                          std::optional<Name> op, std::optional<Int> scattered_axis,
                          bool root_outside) {
  const Arguments in("Collective");
  comm::CollectiveOptions options{.root = in.narrow("root", root),
                                  .scattered_axis = in.narrow("scattered_axis", scattered_axis),
                                  .root_outside = root_outside};
  if (op) {
    options.op = in.choice<comm::ReduceOp>(
        "op", *op, {"sum", "avg", "product", "min", "max", "and", "or", "xor"});
  }
  const auto kind =
      in.choice<comm::CollectiveType>("type", type,
                                      {"broadcast", "gather", "allgather", "scatter", "reduce",
                                       "allreduce", "reduce_scatter", "send_recv"});
  new (self) Collective(kind, in.narrow("team", team), options);
}

void bind_descriptors(nb::module_& module) {
  nb::class_<Collective>(module, "Collective")
      .def("__init__", &construct_collective)
      .def("__repr__", &text_of<Collective>);
  nb::class_<PointToPoint>(module, "PointToPoint")
      .def("__init__",
           [](PointToPoint* self, Name type, Int peer) {
             const Arguments in("PointToPoint");
             new (self) PointToPoint{
                 .direction = in.choice<comm::Direction>("type", type, {"send", "recv"}),
                 .peer = in.narrow("peer", peer)};
           })
      .def("__repr__", &text_of<PointToPoint>);
}

comm::CollectiveTensors tensors_of(const Collective& collective, const OptionalTensor& input,
                                   const OptionalTensor& output) {
  Arguments in(to_string(collective.type()));
  return {.input = in.any("input", input), .output = in.any("output", output)};
}

void bind_posts(nb::class_<Communicator>& type) {
  type.def("workspace_bytes", [](const Communicator& self, const Collective& collective,
                                 const OptionalTensor& input, const OptionalTensor& output) {
    return self.workspace_bytes(collective, tensors_of(collective, input, output));
  });
  type.def("post", [](Communicator& self, const Collective& collective, const OptionalTensor& input,
                      const OptionalTensor& output, const Tensor& scratch, Stream stream) {
    const comm::CollectiveTensors tensors = tensors_of(collective, input, output);
    const Workspace workspace = workspace_of(scratch);
    const nb::gil_scoped_release unlocked;
    return self.post(collective, tensors, workspace, stream);
  });
  type.def("transfer", [](Communicator& self, const PointToPoint& transfer, const Tensor& tensor,
                          Stream stream) {
    const TensorView view = Arguments("PointToPoint").any("tensor", tensor);
    const nb::gil_scoped_release unlocked;
    return self.post(transfer, view, stream);
  });
  type.def("all_to_all",
           [](Communicator& self, Integers team, const Tensor& input, Integers input_rows,
              const Tensor& output, Integers output_rows, Stream stream) {
             Arguments in("all_to_all");
             const comm::AllToAllTensors tensors{.input = in.any("input", input),
                                                 .input_rows = input_rows,
                                                 .output = in.any("output", output),
                                                 .output_rows = output_rows};
             const nb::gil_scoped_release unlocked;
             return self.all_to_all(in.narrow("team", team), tensors, stream);
           });
  type.def("barrier", &Communicator::barrier, WithoutGil());
  type.def("start_coalescing", &Communicator::start_coalescing);
  type.def("cancel_coalescing", &Communicator::cancel_coalescing);
  type.def("end_coalescing", &Communicator::end_coalescing, WithoutGil());
}

}  // namespace

void bind_collectives(nb::module_& module) {
  bind_mesh(module);
  bind_descriptors(module);
  nb::class_<comm::Work>(module, "Work")
      .def("__bool__", [](const comm::Work& self) { return static_cast<bool>(self); })
      .def("wait", &comm::Work::wait, WithoutGil());
  nb::class_<Communicator> type(module, "Communicator");
  type.def(nb::new_([](comm::Team& team, Device device, double timeout) {
        return make_without_gil<Communicator>(
            team, comm::CommunicatorOptions{.device = device, .timeout = timeout});
      }))
      .def_prop_ro("name", &Communicator::name)
      .def_prop_ro("stream_ordered", &Communicator::stream_ordered);
  bind_posts(type);
}

}  // namespace evenmoe::python
