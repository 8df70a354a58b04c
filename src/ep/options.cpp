#include "ep/options.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <span>
#include <utility>
#include <vector>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"
#include "core/formats/numbers.hpp"
#include "core/math.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {
namespace {

using ep::Balance;
using ep::BufferOptions;

constexpr double kMaxTimeout = 1e9;
// See BufferOptions::copy_cost.
constexpr int kHostCopyCost = 1667;
constexpr int kNetworkCopyCost = 12000;

int slots_for(const BufferOptions& options, int ranks) {
  const int own = options.experts / ranks;
  return options.slots.value_or(std::min(options.max_replicas.value_or(own), own));
}

void check_max_replicas(const Checker& check, const BufferOptions& options, int ranks) {
  if (!options.max_replicas) return;
  check.range("max_replicas", *options.max_replicas, 1, kMaxExperts);
  const auto refuse = [&](std::string_view when) {
    check.fail("max_replicas", concat("be left out ", when), concat(*options.max_replicas));
  };
  if (options.balance != Balance::kAuto) refuse("unless balance is auto");
  if (options.local_groups) refuse("with local_groups");
  // options() fills both in.
  if (slots_for(options, ranks) != std::min(*options.max_replicas, options.experts / ranks))
    refuse("beside another number of slots (B)");
}

std::int64_t capacity_for(const BufferOptions& options, int ranks) {
  const std::int64_t rows =
      rows_on_rank(std::int64_t{options.max_tokens} * options.top_k, options.experts / ranks,
                   options.token_padding, ranks, options.balance != Balance::kOff,
                   options.max_replicas.value_or(kMaxExperts));
  return options.local_groups ? round_up<std::int64_t>(rows, options.token_padding) : rows;
}

void check_options(const Checker& check, const BufferOptions& options, int ranks) {
  if (!is_duration(options.timeout) || options.timeout > kMaxTimeout) {
    check.fail("timeout", concat("be positive and at most ", kMaxTimeout, " seconds"),
               concat(options.timeout));
  }
  check.range("max_tokens (S)", options.max_tokens, 1, kMaxRows);
  check.range("hidden (H)", options.hidden, 1, kMaxWidth);
  check.range("top_k (K)", options.top_k, 1, ep::kMaxTopK);
  check.range("experts (E)", options.experts, 1, kMaxExperts);
  if (options.experts % ranks != 0) {
    check.fail("experts (E)", concat("be a multiple of the ", ranks, " ranks"),
               concat(options.experts));
  }
  check.range("slots (B)", options.slots.value_or(1), 1, kMaxExperts);
  if (const int own = options.experts / ranks;
      options.local_groups && options.slots.value_or(own) < own) {
    check.fail("slots (B)", concat("be at least E / R = ", own, " with local_groups"),
               concat(options.slots.value_or(own)));
  }
  check_max_replicas(check, options, ranks);
  check.range("token_padding", options.token_padding, 1, kMaxPadding);
  check.range("balance", static_cast<int>(options.balance), 0, static_cast<int>(Balance::kOff));
  check.range("transport", static_cast<int>(options.transport), 0,
              static_cast<int>(ep::Transport::kFixed));
  check.range("copy_cost", options.copy_cost.value_or(0), 0, kMaxRows);
  check.range("sms (num_sms)", options.sms, 1, kMaxRows);
  if (!is_any_float(options.dtype)) {
    check.fail("dtype", "be bfloat16, float16, float32 or an fp8 type", to_string(options.dtype),
               ErrorCode::kWrongType);
  }
  check.range("the rows of all ranks", ranks * capacity_for(options, ranks), 1, kMaxRows);
  if (options.transport != ep::Transport::kFixed) return;
  if (options.balance == Balance::kExact)
    check.fail("balance", "be auto or off with the fixed transport, which copies no expert",
               "exact");
  if (size_of(options.dtype) == 1) {
    check.fail("dtype", "be bfloat16, float16 or float32 with the fixed transport",
               to_string(options.dtype), ErrorCode::kWrongType);
  }
}

/// 0 if the variable is unset.
int from_environment(const Checker& check, const char* name, std::int64_t limit) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  if (text == nullptr || *text == 0) return 0;
  char* end = nullptr;
  const std::int64_t value = std::strtoll(text, &end, 10);
  if (*end != 0 || value < 1 || value > limit) {
    check.fail(name, concat("be a whole number from 1 to ", limit), concat("'", text, "'"));
  }
  return static_cast<int>(value);
}

/// The SMs for work that stays on a rank; 0 for all.
int local_sms(const Checker& check, const DeviceInfo& device) {
  const std::int64_t limit = device.device.type == DeviceType::kCuda ? device.processors : kMaxRows;
  for (const char* name : {"EVENMOE_NUM_SMS_DEDUP", "MOONEP_NUM_SMS_DEDUP"}) {
    if (const int sms = from_environment(check, name, limit)) return sms;
  }
  return 0;
}

constexpr std::array kOverlappingNames{"auto", "off", "always"};

Overlapping overlapping(const Checker& check) {
  const char* text = std::getenv("EVENMOE_OVERLAP");  // NOLINT(concurrency-mt-unsafe)
  if (text == nullptr || *text == 0) return Overlapping::kAuto;
  const auto* const found = std::ranges::find(kOverlappingNames, std::string_view(text));
  if (found == kOverlappingNames.end())
    check.fail("EVENMOE_OVERLAP", "be auto, off or always", concat("'", text, "'"));
  return static_cast<Overlapping>(found - kOverlappingNames.begin());
}

/// One all-gather compares the options and finds the topology. `invalid` is this rank's own error.
Topology compare(const Checker& check, comm::Team& team, const TransportConfig& config,
                 int declared_host, const std::exception_ptr& invalid) {
  const BufferOptions& options = config.options;
  using Text = std::array<char, 16>;
  const auto text = [](const auto& value) {
    Text fixed{};
    concat(value).copy(fixed.data(), fixed.size() - 1);
    return fixed;
  };
  const auto name = [&](auto value, std::initializer_list<const char*> names) {
    const auto index = static_cast<std::size_t>(value);
    return text(index < names.size() ? names.begin()[index] : "unknown");
  };
  const auto settings = std::to_array<std::pair<std::string_view, Text>>(
      {{"max_tokens (S)", text(options.max_tokens)},
       {"hidden (H)", text(options.hidden)},
       {"top_k (K)", text(options.top_k)},
       {"experts (E)", text(options.experts)},
       {"max_replicas", options.max_replicas ? text(*options.max_replicas) : text("none")},
       {"slots (B)", text(slots_for(options, team.size()))},
       {"token_padding", text(options.token_padding)},
       {"dtype", text(to_string(options.dtype))},
       {"the device's type", name(options.device.type, {"cpu", "cuda"})},
       {"balance", name(options.balance, {"exact", "auto", "off"})},
       {"transport", text(name_of(options.transport))},
       {"copy_cost", options.copy_cost ? text(*options.copy_cost) : text("the default")},
       {"local_groups", text(options.local_groups ? "true" : "false")},
       {"EVENMOE_OVERLAP", text(kOverlappingNames.at(static_cast<int>(config.overlapping)))},
       {"EVENMOE_LINK_GBPS", text(config.link_gigabytes)},
       {"the options", text(invalid ? "invalid" : "valid")}});
  struct Record {
    Topology::Place place;
    std::array<Text, std::tuple_size_v<decltype(settings)>> values;
  } own{.place = Topology::Place::of(declared_host)};
  std::ranges::transform(settings, own.values.begin(), [](const auto& row) { return row.second; });
  std::vector<Record> all(team.size());
  team.all_gather(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)),
                  timeout_or_default(options.timeout));
  if (invalid) std::rethrow_exception(invalid);

  Topology topology;
  for (const auto& [place, values] : all) {
    const std::size_t rank = topology.places.size();
    topology.places.push_back(place);
    const auto [mine, theirs] = std::ranges::mismatch(own.values, values);
    if (theirs == values.end()) continue;
    if (theirs == &values.back())
      check.fail("the options", "be valid on all ranks", concat("an error on rank ", rank));
    check.fail(
        settings.at(theirs - values.begin()).first, "be the same on all ranks",
        concat(mine->data(), " on rank ", team.rank(), " and ", theirs->data(), " on rank ", rank));
  }
  return topology;
}

}  // namespace

const char* name_of(ep::Transport transport) {
  constexpr std::array kNames{"auto", "symmetric", "collective", "hierarchical", "fixed"};
  const auto index = static_cast<std::size_t>(transport);
  return index < kNames.size() ? kNames.at(index) : "unknown";
}

std::int64_t rows_on_rank(std::int64_t picks, std::int64_t local_experts, int padding, int ranks,
                          bool balanced, std::int64_t max_replicas) {
  if (!balanced) return (ranks * picks) + (local_experts * (padding - 1));
  // In the exact plan, say that k ranks run out of their B slots while they relieve one owner. Each
  // has then taken B whole experts, none smaller than any of the m - kB that are left, say of s
  // rows. So at most k(N - Bs) rows fail to leave, and at most (m - kB)s. Both are kN(m - kB) / m
  // where they meet.
  const std::int64_t slots = std::min(max_replicas, local_experts);
  std::int64_t stranded = 0;
  for (std::int64_t k = 1; k < ranks && k * slots < local_experts; ++k)
    stranded = std::max(stranded, k * (local_experts - (k * slots)));
  if (stranded > 0) stranded = ceil_div(picks * stranded, local_experts);
  return picks + stranded + ((local_experts + slots) * (padding - 1));
}

Geometry geometry_for(const BufferOptions& options, int rank, int ranks, int ranks_per_host) {
  const int local_experts = options.experts / ranks;
  Geometry geometry{.rank = rank,
                    .ranks = ranks,
                    .experts = options.experts,
                    .local_experts = local_experts,
                    .slots = slots_for(options, ranks),
                    .max_replicas = options.max_replicas ? slots_for(options, ranks) : 0,
                    .top_k = options.top_k,
                    .picks = options.max_tokens * options.top_k,
                    .padding = options.token_padding,
                    .capacity = static_cast<int>(capacity_for(options, ranks)),
                    .ranks_per_host = ranks_per_host,
                    .balance = options.balance,
                    .local_groups = options.local_groups};
  geometry.copy_cost =
      options.copy_cost.value_or(geometry.has_two_levels() ? kNetworkCopyCost : kHostCopyCost);
  return geometry;
}

TransportConfig for_messages(TransportConfig config, int ranks_per_host) {
  ep::BufferOptions options = config.options;
  if (!options.copy_cost && !config.topology.on_one_host()) options.copy_cost = kNetworkCopyCost;
  config.geometry =
      geometry_for(options, config.geometry.rank, config.geometry.ranks, ranks_per_host);
  return config;
}

TransportConfig agree_on(std::shared_ptr<comm::Team> team, const BufferOptions& options) {
  const Checker check("Buffer", "the buffer", options.device);
  if (team == nullptr) check.fail("team", "be a team", "null");
  check.range("the number of ranks", team->size(), 1, comm::kMaxRanks);
  check.range("the team's rank", team->rank(), 0, team->size() - 1);
  TransportConfig config{.options = options};
  int declared_host = -1;
  std::exception_ptr invalid;
  try {
    config.overlapping = overlapping(check);
    config.link_gigabytes = from_environment(check, "EVENMOE_LINK_GBPS", kMaxRows);
    check_options(check, options, team->size());
    config.local_sms = local_sms(check, check.backend().info());
    if (const int ranks = from_environment(check, "EVENMOE_RANKS_PER_HOST", comm::kMaxRanks))
      declared_host = team->rank() / ranks;
  } catch (const Error&) {
    invalid = std::current_exception();
  }
  config.topology = compare(check, *team, config, declared_host, invalid);
  config.geometry = geometry_for(options, team->rank(), team->size());
  config.options.slots = config.geometry.slots;
  config.site = add_site(
      *team,
      concat("buffer (H=", options.hidden, ", K=", options.top_k, ", E=", options.experts, ")"),
      true);
  config.team = std::move(team);
  return config;
}

}  // namespace evenmoe::detail
