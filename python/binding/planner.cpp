#include "adapt.hpp"
#include "core/layout.hpp"
#include "layer/estimate.hpp"

namespace evenmoe::python {
namespace {

constexpr Adapter kRehearse("rehearse_plan");
constexpr Adapter kDraw("draw_routing");

std::int64_t rehearse_plan(Capsule ids, std::int64_t experts, std::int64_t token_padding,
                           std::int64_t copy_cost, std::string_view balance, Capsule loads,
                           Capsule experts_to_copy, Capsule tokens) {
  const TensorView view = kRehearse.indices("ids", ids);
  const detail::RehearsalOptions options{
      .experts = kRehearse.narrow("experts", experts),
      .token_padding = kRehearse.narrow("token_padding", token_padding),
      .copy_cost = kRehearse.narrow("copy_cost", copy_cost),
      .balance =
          static_cast<ep::Balance>(kRehearse.choice("balance", balance, {"exact", "auto", "off"}))};
  const detail::Rehearsal out{
      .loads = kRehearse.indices("loads", loads),
      .experts_to_copy = kRehearse.indices("experts_to_copy", experts_to_copy),
      .tokens = kRehearse.indices("tokens", tokens)};
  const Unlocked unlocked(view);
  return detail::rehearse_plan(view, options, out);
}

void draw_routing(Capsule popularity, std::uint64_t seed, Capsule ids) {
  const TensorView lengths = kDraw.integers("popularity", popularity);
  const TensorView out = kDraw.indices("ids", ids);
  const Unlocked unlocked(out);
  detail::draw_routing(lengths, seed, out);
}

}  // namespace

void bind_planner(nb::module_& module) {
  module.def("rehearse_plan", &rehearse_plan);
  module.def("draw_routing", &draw_routing);
  module.attr("planner_max_experts") = kMaxExperts;
  module.attr("planner_max_top_k") = ep::kMaxTopK;
  module.attr("planner_max_rows") = detail::kMaxRows;
  module.attr("planner_max_width") = detail::kMaxWidth;
  module.attr("max_popularity") = detail::kMaxPopularity;
}

}  // namespace evenmoe::python
