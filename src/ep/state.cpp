#include "ep/state.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <string>
#include <thread>
#include <utility>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"
#include "comm/memory/mapping.hpp"

namespace evenmoe::detail {
namespace {

using ep::Balance;
using ep::BufferOptions;

constexpr double kLongestTimeout = 1e9;

std::int64_t capacity_for(const BufferOptions& options, int ranks) {
  return rows_on_rank(std::int64_t{options.max_tokens} * options.top_k, options.experts / ranks,
                      options.token_padding, ranks, options.balance != Balance::kOff);
}

void check_options(const Checker& check, const BufferOptions& options, int ranks) {
  if (!is_duration(options.timeout) || options.timeout > kLongestTimeout) {
    check.fail("timeout", concat("be positive and at most ", kLongestTimeout, " seconds"),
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
  check.range("token_padding", options.token_padding, 1, kMaxPadding);
  check.range("balance", static_cast<int>(options.balance), 0, static_cast<int>(Balance::kOff));
  check.range("transport", static_cast<int>(options.transport), 0,
              static_cast<int>(ep::Transport::kCollective));
  check.range("copy_cost", options.copy_cost, 0, kMaxRows);
  check.range("sms (num_sms)", options.sms, 1, kMaxRows);
  if (options.dtype == DType::kInt32 || options.dtype == DType::kInt64 ||
      options.dtype == DType::kUInt8 || size_of(options.dtype) == 0) {
    check.fail("dtype", "be bfloat16, float16, float32 or an fp8 type", to_string(options.dtype),
               ErrorCode::kWrongType);
  }
  check.range("the rows of all ranks", ranks * capacity_for(options, ranks), 1, kMaxRows);
}

/// The SMs for work that stays on a rank, from the environment; 0 for all.
int local_sms(const Checker& check, const DeviceInfo& device) {
  for (const char* name : {"EVENMOE_NUM_SMS_DEDUP", "MOONEP_NUM_SMS_DEDUP"}) {
    const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    if (text == nullptr || *text == 0) continue;
    char* end = nullptr;
    const std::int64_t value = std::strtoll(text, &end, 10);
    const std::int64_t most =
        device.device.type == DeviceType::kCuda ? device.processors : kMaxRows;
    if (*end != 0 || value < 1 || value > most) {
      check.fail(name, concat("be a whole number from 1 to ", most), concat("'", text, "'"));
    }
    return static_cast<int>(value);
  }
  return 0;
}

/// Throws on every rank if any has an `objection`, or they differ.
void agree(const Checker& check, comm::Team& team, const BufferOptions& options,
           const std::exception_ptr& objection) {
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
       {"slots (B)", text(options.slots.value_or(options.experts / team.size()))},
       {"token_padding", text(options.token_padding)},
       {"dtype", text(to_string(options.dtype))},
       {"the device's type", name(options.device.type, {"cpu", "cuda"})},
       {"balance", name(options.balance, {"exact", "auto", "off"})},
       {"transport", name(options.transport, {"auto", "symmetric", "collective"})},
       {"copy_cost", text(options.copy_cost)},
       {"the options", text(objection ? "invalid" : "valid")}});
  std::vector<Text> own;
  own.reserve(settings.size());
  for (const auto& setting : settings) own.push_back(setting.second);
  std::vector<Text> all(team.size() * own.size());
  team.all_gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)),
                  timeout_or_default(options.timeout));
  if (objection) std::rethrow_exception(objection);
  for (std::size_t entry = 0; entry < all.size(); ++entry) {
    const std::size_t index = entry % own.size();
    const std::size_t rank = entry / own.size();
    if (all[entry] == own[index]) continue;
    if (index + 1 == own.size())
      check.fail("the options", "be valid on all ranks", concat("an error on rank ", rank));
    check.fail(settings.at(index).first, "be the same on all ranks",
               concat(own[index].data(), " on rank ", team.rank(), " and ", all[entry].data(),
                      " on rank ", rank));
  }
}

}  // namespace

std::int64_t rows_on_rank(std::int64_t picks, std::int64_t local_experts, int padding, int ranks,
                          bool balanced) {
  const std::int64_t padded = local_experts * (padding - 1);
  return balanced ? picks + (2 * padded) : (ranks * picks) + padded;
}

Geometry geometry_for(const BufferOptions& options, int rank, int ranks) {
  const int local_experts = options.experts / ranks;
  return {.rank = rank,
          .ranks = ranks,
          .experts = options.experts,
          .local_experts = local_experts,
          .slots = options.slots.value_or(local_experts),
          .top_k = options.top_k,
          .picks = options.max_tokens * options.top_k,
          .padding = options.token_padding,
          .capacity = static_cast<int>(capacity_for(options, ranks)),
          .copy_cost = options.copy_cost,
          .balance = options.balance};
}

BufferState::BufferState(std::shared_ptr<comm::Team> members, const BufferOptions& requested)
    : team(std::move(members)), options(requested), bytes(requested) {
  const Checker check("Buffer", "the buffer", options.device);
  if (team == nullptr) check.fail("team", "be a team", "null");
  check.range("the number of ranks", team->size(), 1, comm::kMaxRanks);
  check.range("the team's rank", team->rank(), 0, team->size() - 1);
  std::exception_ptr objection;
  int processors = 0;
  try {
    check_options(check, options, team->size());
    processors = local_sms(check, check.backend().info());
  } catch (const Error&) {
    objection = std::current_exception();
  }
  agree(check, *team, options, objection);

  geometry = geometry_for(options, team->rank(), team->size());
  options.slots = geometry.slots;
  site_ = add_site(
      *team,
      concat("buffer (H=", options.hidden, ", K=", options.top_k, ", E=", options.experts, ")"),
      true);
  choose_transport(processors);
  const std::scoped_lock lock(site_->mutex);
  site_->idle = [this] { return transport->idle(); };
}

void BufferState::stop_answering() const {
  const std::scoped_lock lock(site_->mutex);
  site_->idle = nullptr;
}

/// Symmetric memory fails on all ranks or on none, so they come to the same choice.
void BufferState::choose_transport(int processors) {
  std::string obstacle;
  try {
    if (options.transport != ep::Transport::kCollective) {
      transport = make_symmetric_transport(team, site_, options, geometry, processors);
      options.transport = ep::Transport::kSymmetric;
      return;
    }
  } catch (const Error& error) {
    obstacle = error.what();
    const bool unshared =
        error.code() == ErrorCode::kUnavailable || error.code() == ErrorCode::kDevice;
    const bool demanded = obstacle.find(kFabricHandles) != std::string::npos;
    if (options.transport == ep::Transport::kSymmetric || !unshared || demanded) throw;
  }
  options.transport = ep::Transport::kCollective;
  try {
    transport = make_collective_transport(*team, site_, options, geometry, processors);
  } catch (const Error& error) {
    if (obstacle.empty()) throw;
    throw Error(error.code(),
                concat(obstacle, "; and for the collective transport, ", error.what()));
  }
}

void BufferState::check_capture(std::string_view operation, Stream stream) const {
  if (options.transport != ep::Transport::kCollective || !transport->capturing(stream)) return;
  Checker(operation, "the buffer", options.device)
      .fail("the transport", "be symmetric under graph capture", "collective");
}

Entry::Entry(const BufferState& state, std::string_view operation)
    : Checker(operation, "the buffer", state.options.device), turn_(state.acquire(operation)) {
  if (state.transport == nullptr) fail("the buffer", "be usable", "one that was destroyed");
  if (state.lost_)
    throw ReportedError(state.lost_->code(), state.named(operation, state.lost_->what()));
}

std::string BufferState::named(std::string_view operation, std::string_view message) const {
  return concat(operation, " on rank ", geometry.rank, ": ", message);
}

void BufferState::note_lane(Stream stream) const {
  const std::size_t lane = options.device.type == DeviceType::kCuda
                               ? std::hash<void*>()(stream.handle)
                               : std::hash<std::thread::id>()(std::this_thread::get_id());
  site_->lane.store(lane | 1U, std::memory_order_relaxed);
}

void BufferState::lose(const Error& error) const {
  lost_ = error;
  site_->give_up(error.what());
}

void BufferState::settle(std::string_view operation, Stream stream) const {
  try {
    throw;
  } catch (const DroppedCall& dropped) {
    // A graph would repeat the restart, so that is left to a later call.
    if (!transport->capturing(stream)) {
      transport->restart(Reason::of(dropped.what()), false, stream);
      transport->finish(stream);
      restarted_ = true;
    }
    throw DroppedCall(named(operation, dropped.what()));
  } catch (const Error& error) {
    lose(error);
    throw ReportedError(error.code(), named(operation, error.what()));
  } catch (...) {
    lose({ErrorCode::kPeerTimeout,
          concat("rank ", geometry.rank, " was interrupted in ", operation)});
    throw;
  }
}

void BufferState::set_up(std::string_view operation, const std::function<void()>& body) const {
  try {
    body();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kPeerTimeout) lose(error);
    throw ReportedError(error.code(), named(operation, error.what()));
  }
}

void BufferState::refuse(std::string_view cause, Stream stream) const {
  const ExclusiveUse use = acquire("refuse");
  if (transport == nullptr || lost_) return;
  try {
    if (transport->capturing(stream)) return;  // The peers do not wait for a call that is captured.
    transport->restart(Reason::of(concat("rank ", geometry.rank, " refused the call: ", cause)),
                       true, stream);
    transport->finish(stream);
    restarted_ = true;
  } catch (const Error& error) {
    lose({ErrorCode::kPeerTimeout, concat(error.what(), ", after ", cause)});
  }
}

void BufferState::refuse_and_throw(const Error& error, Stream stream) const {
  if (dynamic_cast<const ReportedError*>(&error) != nullptr) throw;
  refuse(error.what(), stream);
  throw ReportedError(error.code(), error.what());
}

void BufferState::close() const {
  stop_answering();
  transport->close();
  if (lost_) return;
  try {
    transport->check_peers();
  } catch (const DroppedCall&) {  // NOLINT(bugprone-empty-catch): the peers are still there.
  } catch (const Error& error) {
    return lose(error);
  }
  set_up("destroy", [&] { transport->part(); });
}

void poison_outputs(Exchange& link, std::span<const PoisonJob::Output> outputs, Stream stream) {
  while (!outputs.empty()) {
    PoisonJob job{.count = std::min<int>(PoisonJob::kMaxOutputs, static_cast<int>(outputs.size()))};
    std::ranges::copy(outputs.first(job.count), std::begin(job.outputs));
    link.poison(job, stream);
    outputs = outputs.subspan(job.count);
  }
}

void BufferState::check_outside(const Checker& check, std::string_view name,
                                const TensorView& view) const {
  const Regions& regions = transport->regions();
  const std::size_t span = regions.weights - regions.rows + (geometry.capacity * sizeof(float));
  if (overlaps({.data = regions.rows, .bytes = span}, view)) {
    check.fail(name, "lie outside the buffer", "an alias of its views");
  }
}

}  // namespace evenmoe::detail
