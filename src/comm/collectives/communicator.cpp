#include "evenmoe/communicator.hpp"

#include <utility>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/deadline.hpp"
#include "comm/collectives/progress_engine.hpp"

namespace evenmoe {
namespace detail {
namespace {

constexpr std::string_view kName = "Communicator";

/// Errors do not name the operation.
void check_options(const comm::CommunicatorOptions& options) {
  check_timeout(options.timeout);
  static_cast<void>(make_device_ops(options.device));
}

}  // namespace

std::shared_ptr<comm::Link> connect_link(comm::Team& team, const comm::CommunicatorOptions& options,
                                         std::shared_ptr<WaitSite> site) {
  Bootstrap bootstrap(team, kName, timeout_or_default(options.timeout));
  const std::vector<Device> devices = bootstrap.gather([&] {
    check_options(options);
    return options.device;
  });
  for (int rank = 1; rank < team.size(); ++rank) {
    if (devices[rank].type == devices[0].type) continue;
    Checker(kName, "", {})
        .fail("device", "be of one type on all ranks",
              concat(to_string(devices[0]), " on rank 0 and ", to_string(devices[rank]),
                     " on rank ", rank));
  }
  if (!site) site = add_site(team, "communicator", false);
  auto link = bootstrap.conclude([&] { return team.connect(options.device, options.timeout); });
  if (link) link->site = std::move(site);
  return link;
}

std::shared_ptr<ProgressEngine> make_progress_engine(std::shared_ptr<comm::Link> link,
                                                     const comm::CommunicatorOptions& options,
                                                     AbortFlag flag) {
  const Checker check(kName, "", {});
  in_operation(kName, [&] { check_options(options); });
  if (link == nullptr) check.fail("link", "be a link", "null");
  check.range("the link's rank", link->rank(), 0, link->size() - 1);
  if (link->device().type == DeviceType::kCpu) return make_host_engine(std::move(link), options);
  if (link->device() != options.device) {
    check.fail("device", concat("be ", to_string(link->device()), " for ", link->name()),
               to_string(options.device));
  }
  auto engine = make_stream_engine(std::move(link), options, std::move(flag));
  // NCCL connects two ranks at their first message, and blocks the host until both are there.
  in_operation(kName, [&] { engine->post(engine->barrier_steps(), {}).wait(); });
  return engine;
}

ProgressEngine::ProgressEngine(std::shared_ptr<comm::Link> carrier,
                               const comm::CommunicatorOptions& options)
    : link(std::move(carrier)),
      self{.rank = link->rank(), .size = link->size(), .device = options.device},
      timeout(options.timeout),
      local(make_device_ops(options.device)),
      barrier_tokens(local->allocate(self.size)) {}

/// After a failure the ranks no longer agree on which message is which.
template <class Body>
void ProgressEngine::guarded(Body body) {
  check();
  try {
    body();
  } catch (const Error& error) {
    give_up(error);
    throw;
  } catch (...) {
    give_up({ErrorCode::kPeerTimeout, concat("rank ", self.rank, " broke off an operation")});
    throw;
  }
}

void ProgressEngine::give_up(const Error& error) {
  failure_ = error;
  if (link->site) link->site->give_up(error.what());
  withdraw();
}

comm::Work ProgressEngine::post(Steps steps, Stream stream) {
  const ExclusiveUse use = acquire();
  check();
  if (coalesced) {
    coalesced->append(steps);
    return {};
  }
  pair_own_messages(self, steps);
  if (!(replays && stream_ordered()) && local->capturing(stream)) {
    Checker(kName, "", {})
        .fail("the stream", "run its work, so that waits can time out", "one under graph capture");
  }
  guarded([&] { make_way(steps); });
  for (const CopyJob& job : steps.copies) local->run(job, stream);
  if (steps.first.empty() && steps.last.empty()) return {};
  guarded([&] { start(++posted_, std::move(steps), stream); });
  return {shared_from_this(), posted_};
}

void ProgressEngine::wait(std::uint64_t number) {
  const ExclusiveUse use = acquire();
  guarded([&] { finish(number); });
}

Steps ProgressEngine::barrier_steps() const {
  Steps steps;
  steps.all_gather(self, barrier_tokens.get(), 1);
  return steps;
}

void ProgressEngine::check() const {
  if (failure_) throw Error(*failure_);
}

}  // namespace detail

namespace comm {

using detail::Checker;

void Work::wait() const {
  if (engine_) engine_->wait(number_);
}

Communicator::Communicator(Team& team, const CommunicatorOptions& options)
    : Communicator(detail::connect_link(team, options), options) {}

Communicator::Communicator(std::shared_ptr<Link> link, const CommunicatorOptions& options)
    : engine_(detail::make_progress_engine(std::move(link), options)) {}

std::string Communicator::name() const { return engine_->link->name(); }
int Communicator::rank() const { return engine_->self.rank; }
int Communicator::size() const { return engine_->self.size; }
bool Communicator::stream_ordered() const { return engine_->stream_ordered(); }
void Communicator::check() const {
  const detail::ExclusiveUse use = engine_->acquire();
  engine_->check();
}

std::size_t Communicator::workspace_bytes(const Collective& collective,
                                          const CollectiveTensors& tensors) const {
  detail::Arena arena;
  detail::collective_steps(engine_->self, collective, tensors, arena);
  return arena.bytes() == detail::Arena().bytes() ? 0 : arena.bytes();
}

Work Communicator::post(const Collective& collective, const CollectiveTensors& tensors,
                        Workspace workspace, Stream stream) {
  if (const std::size_t needed = workspace_bytes(collective, tensors); needed > 0) {
    const Checker check(to_string(collective.type()), "", {});
    check.workspace(workspace, needed);
    if (tensors.input) check.apart(workspace, "input", *tensors.input);
    if (tensors.output) check.apart(workspace, "output", *tensors.output);
  }
  detail::Arena arena(workspace);
  return engine_->post(detail::collective_steps(engine_->self, collective, tensors, arena), stream);
}

Work Communicator::post(const PointToPoint& transfer, const TensorView& tensor, Stream stream) {
  return engine_->post(detail::transfer_steps(engine_->self, transfer, tensor), stream);
}

Work Communicator::all_to_all(std::span<const int> team, const AllToAllTensors& tensors,
                              Stream stream) {
  return engine_->post(detail::all_to_all_steps(engine_->self, team, tensors), stream);
}

Work Communicator::barrier(Stream stream) {
  return engine_->post(engine_->barrier_steps(), stream);
}

void Communicator::start_coalescing() {
  const detail::ExclusiveUse use = engine_->acquire();
  if (engine_->coalesced) {
    Checker("start_coalescing", "", {}).fail("the last batch", "have ended", "an open one");
  }
  engine_->coalesced.emplace();
}

Work Communicator::end_coalescing(Stream stream) {
  const detail::ExclusiveUse use = engine_->acquire();
  if (!engine_->coalesced) {
    Checker("end_coalescing", "", {}).fail("start_coalescing", "come first", "no open batch");
  }
  return engine_->post(*std::exchange(engine_->coalesced, std::nullopt), stream);
}

void Communicator::cancel_coalescing() {
  const detail::ExclusiveUse use = engine_->acquire();
  engine_->coalesced.reset();
}

}  // namespace comm
}  // namespace evenmoe
