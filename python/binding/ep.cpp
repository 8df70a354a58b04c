// Every call that may meet other ranks releases the GIL, on a GPU too: ranks that are threads of
// one process wait for each other on the host.
#include "evenmoe/ep.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <span>
#include <vector>

#include "adapt.hpp"
#include "core/message.hpp"
#include "ep/state.hpp"

namespace evenmoe::python {
namespace {

using ep::Buffer;
using Capsules = const std::vector<nb::capsule>&;
using BufferClass = nb::class_<Buffer>;

std::vector<TensorView> views_of(const Adapter& adapt, std::string_view name, Capsules capsules) {
  std::vector<TensorView> views;
  views.reserve(capsules.size());
  for (const nb::capsule& capsule : capsules) {
    views.push_back(adapt.any(detail::concat(name, "[", views.size(), "]"), capsule));
  }
  return views;
}

std::vector<nb::capsule> exported(const Buffer& buffer, const std::vector<TensorView>& views) {
  std::vector<nb::capsule> capsules;
  capsules.reserve(views.size());
  for (const TensorView& view : views) capsules.push_back(to_dlpack(view, buffer.keep_alive()));
  return capsules;
}

template <TensorView (Buffer::*View)() const>
nb::capsule exported_view(const Buffer& buffer) {
  return to_dlpack((buffer.*View)(), buffer.keep_alive());
}

void construct_options(ep::BufferOptions* self, std::int64_t max_tokens, std::int64_t hidden,
                       std::int64_t top_k, std::int64_t experts, std::optional<std::int64_t> slots,
                       std::int64_t token_padding, std::string_view dtype,
                       std::string_view device_type, int device_index, std::string_view balance,
                       std::string_view transport, std::optional<std::int64_t> copy_cost,
                       double timeout, std::optional<std::int64_t> processors,
                       bool overlap_launches) {
  constexpr Adapter kAdapt("Buffer");
  constexpr std::array kTypes{DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                              DType::kFloat8E4M3, DType::kFloat8E5M2};
  ep::BufferOptions options;
  options.max_tokens = kAdapt.narrow("S", max_tokens);
  options.hidden = kAdapt.narrow("H", hidden);
  options.top_k = kAdapt.narrow("K", top_k);
  options.experts = kAdapt.narrow("E", experts);
  if (slots) options.slots = kAdapt.narrow("B", *slots);
  options.token_padding = kAdapt.narrow("token_padding", token_padding);
  options.dtype = kTypes.at(kAdapt.choice(
      "dtype", dtype, {"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"}));
  options.device = kAdapt.device(device_type, device_index);
  options.balance =
      static_cast<ep::Balance>(kAdapt.choice("balance", balance, {"exact", "auto", "off"}));
  options.transport = static_cast<ep::Transport>(
      kAdapt.choice("transport", transport, {"auto", "symmetric", "collective"}));
  if (copy_cost) options.copy_cost = kAdapt.narrow("copy_cost", *copy_cost);
  options.timeout = timeout;
  if (processors) options.sms = kAdapt.narrow("num_sms", *processors);
  options.overlap_launches = overlap_launches;
  new (self) ep::BufferOptions(options);
}

void construct_plan(ep::Plan* self, int tokens, std::uint64_t number,
                    const std::array<nb::capsule, 8>& tensors) {
  constexpr Adapter kAdapt("MoonEPCommPlan");
  new (self) ep::Plan{.tokens = tokens,
                      .number = number,
                      .dst = kAdapt.indices("dst", tensors[0]),
                      .cu_seqlens = kAdapt.indices("cu_seqlens", tensors[1]),
                      .experts_to_copy = kAdapt.indices("experts_to_copy", tensors[2]),
                      .zero_fill_ranges = kAdapt.indices("zero_fill_ranges", tensors[3]),
                      .remote_stats = kAdapt.indices("remote_stats", tensors[4]),
                      .dup_groups = kAdapt.indices("dup_groups", tensors[5]),
                      .dup_loffs = kAdapt.indices("dup_loffs", tensors[6]),
                      .dup_counts = kAdapt.indices("dup_counts", tensors[7])};
}

void bind_lifetime(BufferClass& type) {
  type.def(nb::new_([](std::shared_ptr<comm::Team> team, const ep::BufferOptions& options) {
        return make_without_gil<Buffer>(std::move(team), options);
      }))
      .def("destroy", &Buffer::destroy, WithoutGil())
      .def_prop_ro("destroyed", &Buffer::destroyed)
      .def_prop_ro("slots", [](const Buffer& self) { return self.options().slots; })
      .def_prop_ro(
          "collective",
          [](const Buffer& self) { return self.options().transport == ep::Transport::kCollective; })
      .def_prop_ro("capacity", &Buffer::capacity)
      .def_prop_ro("memory_bytes", &Buffer::memory_bytes)
      .def("dispatch_rows", &exported_view<&Buffer::dispatch_rows>)
      .def("combine_rows", &exported_view<&Buffer::combine_rows>)
      .def("row_scales", &exported_view<&Buffer::row_scales>)
      .def("row_weights", &exported_view<&Buffer::row_weights>)
      .def(
          "barrier", [](Buffer& self, RawStream stream) { self.barrier(to_stream(stream)); },
          WithoutGil())
      .def(
          "synchronize",
          [](Buffer& self, RawStream stream) { self.synchronize(to_stream(stream)); }, WithoutGil())
      .def(
          "refuse",
          [](Buffer& self, std::string_view cause, RawStream stream) {
            self.refuse(cause, to_stream(stream));
          },
          WithoutGil());
}

void bind_tokens(BufferClass& type) {
  type.def("plan", [](Buffer& self, Capsule ids, ep::Plan& plan, RawStream stream) {
    const TensorView view = Adapter("plan").integers("ids", ids);
    const nb::gil_scoped_release unlocked;
    self.plan(view, plan, to_stream(stream));
    return plan.number;
  });
  type.def("dispatch",
           [](Buffer& self, const ep::Plan& plan, Capsule x, OptionalCapsule scales,
              OptionalCapsule weights, OptionalCapsule rows_out, OptionalCapsule scales_out,
              OptionalCapsule weights_out, bool inter_rank_sync, RawStream stream) {
             const Adapter adapt("dispatch");
             const ep::DispatchTensors tensors{
                 .x = adapt.any("x", x),
                 .scales = adapt.optional_floats("scales", scales),
                 .weights = adapt.optional_floats("weights", weights),
                 .rows_out = adapt.optional_any("rows_out", rows_out),
                 .scales_out = adapt.optional_floats("scales_out", scales_out),
                 .weights_out = adapt.optional_floats("weights_out", weights_out)};
             const nb::gil_scoped_release unlocked;
             self.dispatch(plan, tensors, {.inter_rank_sync = inter_rank_sync}, to_stream(stream));
           });
  type.def("combine", [](Buffer& self, const ep::Plan& plan, Capsule rows, OptionalCapsule weights,
                         Capsule out, OptionalCapsule weights_out, bool inter_rank_sync,
                         bool apply_weights, RawStream stream) {
    const Adapter adapt("combine");
    const ep::CombineTensors tensors{
        .rows = adapt.floats("rows", rows),
        .weights = adapt.optional_floats("weights", weights),
        .out = adapt.floats("out", out),
        .weights_out = adapt.optional_floats("weights_out", weights_out)};
    const nb::gil_scoped_release unlocked;
    self.combine(plan, tensors,
                 {.inter_rank_sync = inter_rank_sync, .apply_weights = apply_weights},
                 to_stream(stream));
  });
}

/// Binds an operation that takes a plan's experts_to_copy and a list of per-expert tensors.
template <void (Buffer::*Operation)(const TensorView&, std::span<const TensorView>, Stream)>
void bind_copy(BufferClass& type, const char* name, std::string_view argument) {
  type.def(name, [=](Buffer& self, Capsule experts_to_copy, Capsules tensors, RawStream stream) {
    const Adapter adapt(name);
    const TensorView table = adapt.indices("experts_to_copy", experts_to_copy);
    const std::vector<TensorView> views = views_of(adapt, argument, tensors);
    const nb::gil_scoped_release unlocked;
    (self.*Operation)(table, views, to_stream(stream));
  });
}

void bind_replicas(BufferClass& type) {
  bind_copy<&Buffer::prefetch>(type, "prefetch", "tensors");
  bind_copy<&Buffer::push_replicas>(type, "push_replicas", "parameters");
  bind_copy<&Buffer::reduce_replica_gradients>(type, "reduce_replica_gradients", "gradients");
  type.def("reduce_gradients", [](Buffer& self, Capsule experts_to_copy, Capsules experts,
                                  Capsules slots, RawStream stream) {
    const Adapter adapt("reduce_gradients");
    const TensorView table = adapt.indices("experts_to_copy", experts_to_copy);
    const std::vector<TensorView> slot_views = views_of(adapt, "slots", slots);
    std::vector<ep::Gradients> gradients;
    for (const TensorView& view : views_of(adapt, "gradients", experts)) {
      gradients.push_back({.experts = view, .slots = slot_views.at(gradients.size())});
    }
    const nb::gil_scoped_release unlocked;
    self.reduce_gradients(table, gradients, to_stream(stream));
  });
  type.def("reserve", [](Buffer& self, Capsules parameters, bool gradients, RawStream stream) {
    const std::vector<TensorView> views = views_of(Adapter("reserve"), "parameters", parameters);
    const nb::gil_scoped_release unlocked;
    self.reserve(views, gradients, to_stream(stream));
  });
  type.def("replicas", [](const Buffer& self, Capsules parameters) {
    const Adapter adapt("push_replicas");
    return exported(self, self.replicas(views_of(adapt, "parameters", parameters)));
  });
  type.def("replica_gradients", [](const Buffer& self, Capsules parameters) {
    const Adapter adapt("replica_gradients");
    return exported(self, self.replica_gradients(views_of(adapt, "parameters", parameters)));
  });
}

}  // namespace

void bind_ep(nb::module_& module) {
  nb::class_<ep::BufferOptions>(module, "BufferOptions").def("__init__", &construct_options);
  nb::class_<ep::Plan>(module, "Plan").def("__init__", &construct_plan);
  BufferClass type(module, "Buffer");
  bind_lifetime(type);
  bind_tokens(type);
  bind_replicas(type);
  module.attr("unnamed_layer") = ep::LayerCall::kUnnamed;
  module.def("rows_on_rank", &detail::rows_on_rank);
}

}  // namespace evenmoe::python
