// Every call that may meet other ranks releases the GIL, on a GPU too: ranks that are threads of
// one process wait for each other on the host.
#include "evenmoe/ep.hpp"

#include <span>

#include "arguments.hpp"
#include "ep/state.hpp"
#include "layer/estimate.hpp"

namespace evenmoe::python {
namespace {

using ep::Buffer;
using Tensors = const std::vector<Tensor>&;
using OptionalInt = std::optional<Int>;
using BufferClass = nb::class_<Buffer>;
using RawPlan = std::tuple<int, std::uint64_t, std::array<Tensor, 8>>;

ep::Balance balance_of(const Arguments& in, Name balance) {
  return in.choice<ep::Balance>("balance", balance, {"exact", "auto", "off"});
}

void construct_options(ep::BufferOptions* self, const std::array<Int, 5>& sizes, OptionalInt slots,
                       Name dtype, Device device, Name balance, Name transport,
                       OptionalInt copy_cost, OptionalInt max_replicas, double timeout,
                       OptionalInt sms, bool overlap_launches) {
  constexpr std::array kTypes{DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                              DType::kFloat8E4M3, DType::kFloat8E5M2};
  const Arguments in("Buffer");
  ep::BufferOptions options;
  options.max_tokens = in.narrow("S", sizes[0]);
  options.hidden = in.narrow("H", sizes[1]);
  options.top_k = in.narrow("K", sizes[2]);
  options.experts = in.narrow("E", sizes[3]);
  options.token_padding = in.narrow("token_padding", sizes[4]);
  options.slots = in.narrow("B", slots);
  options.dtype = kTypes.at(in.choice<int>(
      "dtype", dtype, {"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"}));
  options.device = device;
  options.balance = balance_of(in, balance);
  options.transport = in.choice<ep::Transport>(
      "transport", transport, {"auto", "symmetric", "collective", "hierarchical", "fixed"});
  options.copy_cost = in.narrow("copy_cost", copy_cost);
  options.max_replicas = in.narrow("max_replicas", max_replicas);
  options.timeout = timeout;
  if (sms) options.sms = in.narrow("num_sms", *sms);
  options.overlap_launches = overlap_launches;
  new (self) ep::BufferOptions(options);
}

ep::Plan plan_of(Arguments& in, const RawPlan& raw) {
  const auto& [tokens, number, tensors] = raw;
  return {.tokens = tokens,
          .number = number,
          .dst = in.integers("dst", tensors[0]),
          .cu_seqlens = in.integers("cu_seqlens", tensors[1]),
          .experts_to_copy = in.integers("experts_to_copy", tensors[2]),
          .zero_fill_ranges = in.integers("zero_fill_ranges", tensors[3]),
          .remote_stats = in.integers("remote_stats", tensors[4]),
          .dup_groups = in.integers("dup_groups", tensors[5]),
          .dup_loffs = in.integers("dup_loffs", tensors[6]),
          .dup_counts = in.integers("dup_counts", tensors[7])};
}

template <TensorView (Buffer::*kView)() const>
nb::object exported_view(const Buffer& buffer) {
  return to_dlpack((buffer.*kView)(), buffer.keep_alive());
}

std::vector<nb::object> exported(const Buffer& buffer, const std::vector<TensorView>& views) {
  std::vector<nb::object> capsules;
  capsules.reserve(views.size());
  for (const TensorView& view : views) capsules.push_back(to_dlpack(view, buffer.keep_alive()));
  return capsules;
}

void bind_lifetime(BufferClass& type) {
  type.def(nb::new_([](std::shared_ptr<comm::Team> team, const ep::BufferOptions& options) {
        return make_without_gil<Buffer>(std::move(team), options);
      }))
      .def("destroy", &Buffer::destroy, WithoutGil())
      .def_prop_ro("destroyed", &Buffer::destroyed)
      .def_prop_ro("slots", [](const Buffer& self) { return self.options().slots.value_or(0); })
      .def_prop_ro("transport",
                   [](const Buffer& self) { return detail::name_of(self.options().transport); })
      .def_prop_ro("capacity", &Buffer::capacity)
      .def_prop_ro("memory_bytes", &Buffer::memory_bytes)
      .def("dispatch_rows", &exported_view<&Buffer::dispatch_rows>)
      .def("combine_rows", &exported_view<&Buffer::combine_rows>)
      .def("fp8_rows", &exported_view<&Buffer::fp8_rows>)
      .def("row_scales", &exported_view<&Buffer::row_scales>)
      .def("row_weights", &exported_view<&Buffer::row_weights>)
      .def("barrier", &Buffer::barrier, WithoutGil())
      .def("synchronize", &Buffer::synchronize, WithoutGil())
      .def("refuse", &Buffer::refuse, WithoutGil());
}

void bind_tokens(BufferClass& type) {
  type.def("plan", [](Buffer& self, const Tensor& ids, const RawPlan& raw_plan, Stream stream) {
    Arguments in("plan");
    const TensorView view = in.integers("ids", ids);
    ep::Plan plan = plan_of(in, raw_plan);
    const nb::gil_scoped_release unlocked;
    self.plan(view, plan, stream);
    return plan.number;
  });
  type.def("dispatch",
           [](Buffer& self, const RawPlan& raw_plan, const Tensor& x,
              const std::array<OptionalTensor, 5>& others, bool inter_rank_sync, Stream stream) {
             Arguments in("dispatch");
             const ep::Plan plan = plan_of(in, raw_plan);
             const ep::DispatchTensors tensors{.x = in.any("x", x),
                                               .scales = in.floats("scales", others[0]),
                                               .weights = in.floats("weights", others[1]),
                                               .rows_out = in.any("rows_out", others[2]),
                                               .scales_out = in.floats("scales_out", others[3]),
                                               .weights_out = in.floats("weights_out", others[4])};
             const nb::gil_scoped_release unlocked;
             self.dispatch(plan, tensors, {.inter_rank_sync = inter_rank_sync}, stream);
           });
  type.def("combine", [](Buffer& self, const RawPlan& raw_plan, const Tensor& rows,
                         const OptionalTensor& weights, const Tensor& out,
                         const OptionalTensor& weights_out, bool inter_rank_sync,
                         bool apply_weights, Stream stream) {
    Arguments in("combine");
    const ep::Plan plan = plan_of(in, raw_plan);
    const ep::CombineTensors tensors{.rows = in.floats("rows", rows),
                                     .weights = in.floats("weights", weights),
                                     .out = in.floats("out", out),
                                     .weights_out = in.floats("weights_out", weights_out)};
    const nb::gil_scoped_release unlocked;
    self.combine(plan, tensors,
                 {.inter_rank_sync = inter_rank_sync, .apply_weights = apply_weights}, stream);
  });
}

/// Binds an operation that takes a plan's experts_to_copy and a list of per-expert tensors.
template <void (Buffer::*kOperation)(const TensorView&, std::span<const TensorView>, Stream)>
void bind_copy(BufferClass& type, const char* name, Name argument) {
  type.def(name, [=](Buffer& self, const Tensor& experts_to_copy, Tensors tensors, Stream stream) {
    Arguments in(name);
    const TensorView table = in.integers("experts_to_copy", experts_to_copy);
    const std::vector<TensorView> views = in.any(argument, tensors);
    const nb::gil_scoped_release unlocked;
    (self.*kOperation)(table, views, stream);
  });
}

void bind_replicas(BufferClass& type) {
  bind_copy<&Buffer::prefetch>(type, "prefetch", "tensors");
  bind_copy<&Buffer::push_replicas>(type, "push_replicas", "parameters");
  bind_copy<&Buffer::reduce_replica_gradients>(type, "reduce_replica_gradients", "gradients");
  type.def("push_experts", [](Buffer& self, const Tensor& experts_to_copy, Tensors parameters,
                              Tensors slots, Stream stream) {
    Arguments in("push_experts");
    const TensorView table = in.integers("experts_to_copy", experts_to_copy);
    const std::vector<TensorView> views = in.any("parameters", parameters);
    const std::vector<TensorView> slot_views = in.any("slots", slots);
    const nb::gil_scoped_release unlocked;
    self.push_experts(table, views, slot_views, stream);
  });
  type.def("reduce_gradients", [](Buffer& self, const Tensor& experts_to_copy, Tensors experts,
                                  Tensors slots, Stream stream) {
    Arguments in("reduce_gradients");
    const TensorView table = in.integers("experts_to_copy", experts_to_copy);
    const std::vector<TensorView> slot_views = in.any("slots", slots);
    std::vector<ep::Gradients> gradients;
    for (const TensorView& view : in.any("gradients", experts)) {
      gradients.push_back({.experts = view, .slots = slot_views.at(gradients.size())});
    }
    const nb::gil_scoped_release unlocked;
    self.reduce_gradients(table, gradients, stream);
  });
  type.def("reserve", [](Buffer& self, Tensors parameters, bool gradients, Stream stream) {
    const std::vector<TensorView> views = Arguments("reserve").any("parameters", parameters);
    const nb::gil_scoped_release unlocked;
    self.reserve(views, gradients, stream);
  });
  type.def("replicas", [](const Buffer& self, Tensors parameters) {
    return exported(self, self.replicas(Arguments("push_replicas").any("parameters", parameters)));
  });
  type.def("replica_gradients", [](const Buffer& self, Tensors parameters) {
    Arguments in("replica_gradients");
    return exported(self, self.replica_gradients(in.any("parameters", parameters)));
  });
}

/// The planner by itself, on the CPU.
void bind_planner(nb::module_& module) {
  module.def(
      "rehearse_plan", [](const Tensor& ids, Int experts, Int token_padding, Int copy_cost,
                          Name balance, Int ranks_per_host, const std::array<Tensor, 3>& out) {
        Arguments in("rehearse_plan");
        return detail::rehearse_plan(in.integers("ids", ids),
                                     {.experts = in.narrow("experts", experts),
                                      .token_padding = in.narrow("token_padding", token_padding),
                                      .copy_cost = in.narrow("copy_cost", copy_cost),
                                      .ranks_per_host = in.narrow("ranks_per_host", ranks_per_host),
                                      .balance = balance_of(in, balance)},
                                     {.loads = in.integers("loads", out[0]),
                                      .experts_to_copy = in.integers("experts_to_copy", out[1]),
                                      .tokens = in.integers("tokens", out[2])});
      });
  module.def("draw_routing", [](const Tensor& popularity, std::uint64_t seed, const Tensor& ids) {
    Arguments in("draw_routing");
    detail::draw_routing(in.integers("popularity", popularity), seed, in.integers("ids", ids));
  });
  module.def("rows_on_rank", &detail::rows_on_rank);
  module.attr("max_popularity") = detail::kMaxPopularity;
}

}  // namespace

void bind_ep(nb::module_& module) {
  nb::class_<ep::BufferOptions>(module, "BufferOptions")
      .def("__init__", &construct_options)
      .def_rw("local_groups", &ep::BufferOptions::local_groups);
  BufferClass type(module, "Buffer");
  bind_lifetime(type);
  bind_tokens(type);
  bind_replicas(type);
  bind_planner(module);
  module.attr("unnamed_layer") = ep::LayerCall::kUnnamed;
  module.attr("max_top_k_across_ranks") = ep::kMaxTopK;
}

}  // namespace evenmoe::python
