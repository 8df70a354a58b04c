// The collectives, and the layer over them, on four ranks. The program's argument is the back end:
// threads or, under mpirun, mpi, mpi-cuda (GPU tensors through the host) or nccl. Without a GPU the
// last two exit with kSkipped.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#include "collective_reference.hpp"
#include "comm/collectives/device_ops.hpp"
#include "evenmoe/communicator.hpp"
#include "evenmoe/ep.hpp"
#include "evenmoe/kernel.hpp"
#include "evenmoe/mpi.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

using comm::Direction;

constexpr int kSkipped = 77;
constexpr int kRanks = 4;
constexpr std::int32_t kUntouched = -7;
constexpr double kTimeout = 30;

std::string backend;
thread_local std::shared_ptr<comm::Team> world;
Device device;

/// A vector on the device.
template <class T>
class Array {
 public:
  explicit Array(const std::vector<T>& values)
      : count_(values.size()), memory_(local_->allocate(bytes() + 1)) {
    copy(memory_.get(), values.data());
  }

  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(count_);
    copy(values.data(), memory_.get());
    return values;
  }
  [[nodiscard]] TensorView view(DType dtype, std::initializer_list<std::int64_t> shape) const {
    return {memory_.get(), dtype, shape, device};
  }
  /// [rows, the rest] of int32.
  [[nodiscard]] TensorView rows(std::int64_t count) const {
    return view(DType::kInt32, {count, static_cast<std::int64_t>(count_) / std::max(count, 1L)});
  }
  [[nodiscard]] Workspace workspace() const { return {.data = memory_.get(), .bytes = bytes()}; }

 private:
  [[nodiscard]] std::size_t bytes() const { return count_ * sizeof(T); }
  void copy(void* to, const void* from) const {
    if (count_ == 0) return;
    local_->run(detail::CopyJob{.to = static_cast<std::byte*>(to),
                                .from = static_cast<const std::byte*>(from),
                                .bytes = bytes()},
                {});
    local_->synchronize({});
  }

  std::shared_ptr<const detail::DeviceOps> local_ = detail::make_device_ops(device);
  std::size_t count_;
  std::shared_ptr<std::byte> memory_;
};

class Posted {
 public:
  Posted(comm::Communicator& communicator, const Collective& collective, int width)
      : name_(to_string(collective)),
        serial_(collective, communicator.rank(), width),
        input_(serial_.input),
        output_(Values(serial_.output.size(), kUntouched)),
        scratch_(std::vector<std::byte>(communicator.workspace_bytes(collective, tensors()))),
        work_(communicator.post(collective, tensors(), scratch_.workspace())) {}

  [[nodiscard]] const comm::Work& work() const { return work_; }
  void check() const {
    work_.wait();
    EXPECT_TRUE(output_.read() == serial_.output) << name_;
    EXPECT_TRUE(input_.read() == serial_.input) << name_;
  }

 private:
  [[nodiscard]] comm::CollectiveTensors tensors() const {
    return {.input = input_.rows(serial_.input_rows), .output = output_.rows(serial_.output_rows)};
  }

  std::string name_;
  Serial serial_;
  Array<std::int32_t> input_;
  Array<std::int32_t> output_;
  Array<std::byte> scratch_;
  comm::Work work_;
};

const std::vector<std::vector<int>> kTeams{{0, 1, 2, 3}, {3, 0, 1}, {2, 0}, {1}};

/// Connecting is slow on NCCL, so the tests share one.
thread_local std::optional<comm::Communicator> shared;

void connect() {
  shared.emplace(*world, comm::CommunicatorOptions{.device = device, .timeout = kTimeout});
}

void on_each_rank(void (*test)()) {
  if (backend != "threads") return test();
  std::vector<std::jthread> threads;
  for (const auto& member : comm::make_thread_team(kRanks)) {
    threads.emplace_back([=] {
      world = member;
      connect();
      test();
      world->all_gather({}, {}, kTimeout);
    });
  }
}

void equal_the_serial_ones() {
  EXPECT_EQ(shared->name(), backend == "mpi-cuda" ? "mpi" : backend);
  for (const std::vector<int>& team : kTeams) {
    const bool sends = team.size() > 1 && std::ranges::count(team, world->rank()) == 1;
    for (const Collective& collective : every_collective(team)) {
      const Posted posted(*shared, collective, 7);
      EXPECT_EQ(static_cast<bool>(posted.work()), sends) << to_string(collective);
      posted.check();
    }
  }
}

TEST(Collectives, TakeLargeTensors) {
  if (backend == "threads") GTEST_SKIP() << "threads copy messages of every size alike";
  for (const Collective& collective : every_collective(kTeams.front())) {
    if (collective.options().op > ReduceOp::kAvg) continue;
    Posted(*shared, collective, 40'001).check();
  }
}

void run_many_at_once_and_coalesced() {
  for (const bool coalesced : {false, true}) {
    std::vector<Posted> posted;
    if (coalesced) shared->start_coalescing();
    for (const std::vector<int>& team : kTeams) {
      for (const Collective& each : every_collective(team)) posted.emplace_back(*shared, each, 3);
    }
    if (coalesced) shared->end_coalescing().wait();
    if (world->rank() % 2 == 1) std::ranges::reverse(posted);
    for (const Posted& each : posted) each.check();
  }
}

void pass_round_a_ring() {
  const int rank = world->rank();
  for (int distance = 0; distance < kRanks; ++distance) {
    const int source = (rank + kRanks - distance) % kRanks;
    const Array sent(values_of(rank, rank + 1));
    const Array received(Values(source + 1, kUntouched));
    shared->start_coalescing();
    shared->post({.direction = Direction::kSend, .peer = (rank + distance) % kRanks}, sent.rows(1));
    shared->post({.direction = Direction::kReceive, .peer = source}, received.rows(1));
    shared->end_coalescing().wait();
    EXPECT_EQ(received.read(), values_of(source, source + 1));
  }
  shared->barrier().wait();
}

void exchange_uneven_rows() {
  const int rank = world->rank();
  for (const std::vector<int>& team : kTeams) {
    const auto pack = [&](bool outgoing, std::vector<std::int64_t>& counts) {
      Values all;
      for (const int member : team) {
        const int pair = outgoing ? (kRanks * rank) + member : (kRanks * member) + rank;
        const Values part = values_of(pair, counts.emplace_back(pair % 3));
        all.insert(all.end(), part.begin(), part.end());
      }
      all.push_back(kUntouched);
      return all;
    };
    std::vector<std::int64_t> input_rows;
    std::vector<std::int64_t> output_rows;
    const Values sent = pack(true, input_rows);
    const Values expected = pack(false, output_rows);
    const Values untouched(expected.size(), kUntouched);
    const Array input(sent);
    const Array output(untouched);
    shared
        ->all_to_all(team, {input.rows(std::ssize(sent)), input_rows,
                            output.rows(std::ssize(expected)), output_rows})
        .wait();
    EXPECT_EQ(output.read(), std::ranges::count(team, rank) == 1 ? expected : untouched);
  }
}

void refuse_a_small_workspace() {
  const Array data(Values(64));
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"Allreduce: expected workspace"}, [&] {
    shared->post({kAllreduce, kTeams.front(), {.op = ReduceOp::kSum}},
                 {data.rows(1), data.rows(1)});
  }));
}

// Every token wants two of rank 0's experts, so the others get copies.
void carry_the_layer() {
  constexpr std::int64_t kTokens = 24;
  constexpr std::int64_t kHidden = 16;
  constexpr std::int64_t kInner = 8;
  constexpr std::int64_t kOwn = 2;
  constexpr DType kType = DType::kFloat32;
  const auto floats = [](int seed, std::size_t count) {
    std::vector<float> values;
    for (const int value : values_of(seed, count)) values.push_back(static_cast<float>(value) / 99);
    return Array(values);
  };
  const int rank = world->rank();
  const Array x = floats(rank, kTokens * kHidden);
  const Array weights = floats(rank + kRanks, kTokens * 2);
  Values picks(kTokens * 2);
  for (int slot = 0; slot < std::ssize(picks); ++slot) picks[slot] = slot % 2;
  const Array ids(picks);

  // Rank 0's parameters give the result on one device.
  const auto layer = [&](int owner, ep::Buffer* buffer) {
    const Array gate_up = floats(100 + owner, kOwn * 2 * kInner * kHidden);
    const Array down = floats(200 + owner, kOwn * kHidden * kInner);
    const Array out(std::vector<float>(kTokens * kHidden, NAN));
    const ExpertsTensors tensors{.x = x.view(kType, {kTokens, kHidden}),
                                 .ids = ids.rows(kTokens),
                                 .weights = weights.view(kType, {kTokens, 2}),
                                 .gate_up = gate_up.view(kType, {kOwn, 2 * kInner, kHidden}),
                                 .down = down.view(kType, {kOwn, kHidden, kInner}),
                                 .out = out.view(kType, {kTokens, kHidden})};
    const ExpertsPlan plan = buffer ? buffer->plan_experts(tensors) : plan_experts(tensors);
    const Array scratch{std::vector<std::byte>(plan.workspace_bytes)};
    if (buffer != nullptr) {
      buffer->reserve(std::array{tensors.gate_up.data, tensors.down.data});
      buffer->experts(tensors, {}, scratch.workspace());
    } else {
      experts(tensors, {}, scratch.workspace());
    }
    return out.read();
  };
  ep::Buffer buffer(world, {.max_tokens = kTokens,
                            .hidden = kHidden,
                            .top_k = 2,
                            .experts = kRanks * kOwn,
                            .dtype = kType,
                            .device = device,
                            .transport = ep::Transport::kCollective,
                            .timeout = kTimeout});
  const std::vector<float> got = layer(rank, &buffer);
  const std::vector<float> expected = layer(0, nullptr);
  buffer.destroy();
  for (std::size_t at = 0; at < got.size(); ++at) ASSERT_NEAR(got[at], expected[at], 1e-4) << at;
}

void ends_at_the_deadline() {
  const std::shared_ptr<comm::Link> link = world->connect(device, kTimeout);
  comm::Communicator(link, {.device = device, .timeout = kTimeout}).barrier().wait();
  const double timeout = device == Device::cpu() ? 0.3 : 3;
  comm::Communicator communicator(link, {.device = device, .timeout = timeout});
  if (world->rank() != 1) {
    const Array data(Values(4));
    const comm::Work work =
        communicator.post({.direction = Direction::kReceive, .peer = 1}, data.rows(1));
    const auto expected = {std::string_view("rank 1 did not arrive within")};
    EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, expected, [&] { work.wait(); }));
    EXPECT_TRUE(throws(ErrorCode::kPeerTimeout, expected, [&] { communicator.barrier(); }));
    EXPECT_EQ(Array(Values{5}).read(), Values{5});
  }
  world->all_gather({}, {}, kTimeout);
}

TEST(Collectives, EqualTheSerialOnes) { on_each_rank(equal_the_serial_ones); }
TEST(Collectives, RunManyAtOnceAndCoalesced) { on_each_rank(run_many_at_once_and_coalesced); }
TEST(Collectives, PassRoundARing) { on_each_rank(pass_round_a_ring); }
TEST(Collectives, ExchangeUnevenRows) { on_each_rank(exchange_uneven_rows); }
TEST(Collectives, RefuseASmallWorkspace) { on_each_rank(refuse_a_small_workspace); }
TEST(Collectives, CarryTheLayer) { on_each_rank(carry_the_layer); }
// After it MPI is not finalised, so it runs by itself.
TEST(LostRank, EndsAtTheDeadline) { on_each_rank(ends_at_the_deadline); }

int run() {
  if (backend == "threads") return RUN_ALL_TESTS();
  world = comm::make_mpi_team({.nccl = backend == "nccl", .timeout = kTimeout});
  if (world->size() != kRanks) throw std::invalid_argument("expected mpirun -n 4");
  if (backend != "mpi") {
    if (cuda_device_count() == 0) {
      if (world->rank() == 0) std::cout << backend << ": Skipped\nneeds a GPU\n";
      return kSkipped;
    }
    device = Device::cuda(world->rank() % cuda_device_count());
  }
  if (backend == "nccl" && cuda_device_count() < kRanks) {
    // NCCL lets ranks share a GPU only if it takes them for different hosts.
    // NOLINTBEGIN(concurrency-mt-unsafe)
    setenv("NCCL_HOSTID", ("evenmoe-" + std::to_string(world->rank())).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    // NOLINTEND(concurrency-mt-unsafe)
  }
  connect();
  const int status = RUN_ALL_TESTS();
  shared.reset();
  return status;
}

}  // namespace
}  // namespace evenmoe::testing

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  evenmoe::testing::backend = argc > 1 ? argv[1] : "threads";
  try {
    return evenmoe::testing::run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
