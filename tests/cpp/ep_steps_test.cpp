// Steps of training with ranks as threads, over each transport. Nothing but the buffer's own
// barriers orders the ranks between steps, so ThreadSanitizer sees any that is missing.
#include <algorithm>
#include <chrono>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>

#include "ep/options.hpp"
#include "ep_support.hpp"
#include "reference.hpp"

namespace evenmoe::testing {
namespace {

constexpr int kRanks = 6;
constexpr int kOwn = 2;
constexpr int kExperts = kRanks * kOwn;
constexpr int kTopK = 2;
constexpr int kTokens = 12;
constexpr int kHidden = 24;
constexpr int kInner = 10;
constexpr int kSteps = 3;
constexpr DType kType = DType::kFloat32;

ep::BufferOptions options_for(ep::Transport transport) {
  return {.max_tokens = kTokens,
          .hidden = kHidden,
          .top_k = kTopK,
          .experts = kExperts,
          .token_padding = 4,
          .dtype = kType,
          .transport = transport};
}

/// Each step makes another rank's first expert hot.
Ids skewed_ids(int step, int tokens, std::mt19937& engine) {
  Ids ids(std::size_t{kTopK} * tokens);
  for (std::int32_t& id : ids) {
    id = engine() % 3 == 0 ? static_cast<int>(engine() % (kExperts + 1)) - 1 : step * kOwn;
  }
  return ids;
}

/// `count` entries along axis 0 of a contiguous tensor, from entry part * count.
TensorView part_of(const TensorView& whole, int part, int count) {
  const float* data = whole.data<float>() + (whole.stride(0) * part * count);
  if (whole.rank() == 2) return {data, whole.dtype(), {count, whole.size(1)}};
  return {data, whole.dtype(), {count, whole.size(1), whole.size(2)}};
}

std::vector<double> values_of(const TensorView& view) {
  return {view.data<float>(), view.data<float>() + view.numel()};
}

/// One step's inputs and results, for all ranks.
struct Step {
  static constexpr int kAll = kRanks * kTokens;

  explicit Step(int step) : engine(step), ids(skewed_ids(step, kAll, engine)) {}

  TensorView input(std::initializer_list<std::int64_t> shape) {
    const std::int64_t count = TensorView(nullptr, kType, shape).numel();
    return arrays.emplace_back(Floats::random(kType, count, 0.5F, engine)).view(shape);
  }
  TensorView output(std::initializer_list<std::int64_t> shape) {
    return arrays.emplace_back(kType, TensorView(nullptr, kType, shape).numel()).view(shape);
  }

  std::mt19937 engine;
  Ids ids;
  std::vector<Floats> arrays;
  ExpertsTensors tensors{.x = input({kAll, kHidden}),
                         .ids = {ids.data(), DType::kInt32, {kAll, kTopK}},
                         .weights = input({kAll, kTopK}),
                         .gate_up = input({kExperts, 2L * kInner, kHidden}),
                         .down = input({kExperts, kHidden, kInner}),
                         .out = output({kAll, kHidden}),
                         .pre_activation = output({std::int64_t{kAll} * kTopK, 2L * kInner})};
  ExpertsGradients gradients{.out = input({kAll, kHidden}),
                             .x = output({kAll, kHidden}),
                             .weights = output({kAll, kTopK}),
                             .gate_up = output({kExperts, 2L * kInner, kHidden}),
                             .down = output({kExperts, kHidden, kInner})};
};

void train_alone(const Step& step) {
  std::vector<std::byte> memory(
      std::max(plan_experts(step.tensors).workspace_bytes,
               plan_experts_backward(step.tensors, step.gradients).workspace_bytes));
  const Workspace workspace{.data = memory.data(), .bytes = memory.size()};
  experts(step.tensors, {}, workspace);
  experts_backward(step.tensors, step.gradients, {}, workspace);
}

ExpertsTensors share_of(const Step& step, int rank) {
  return {.x = part_of(step.tensors.x, rank, kTokens),
          .ids = {&step.ids[std::size_t{kTokens} * kTopK * rank], DType::kInt32, {kTokens, kTopK}},
          .weights = part_of(step.tensors.weights, rank, kTokens),
          .gate_up = part_of(step.tensors.gate_up.data, rank, kOwn),
          .down = part_of(step.tensors.down.data, rank, kOwn),
          .out = part_of(step.tensors.out, rank, kTokens)};
}

void train_share(ep::Buffer& buffer, const Step& step) {
  const int rank = buffer.rank();
  const Floats kept(kType, 2L * kInner * buffer.capacity());
  ExpertsTensors tensors = share_of(step, rank);
  tensors.pre_activation = kept.view({buffer.capacity(), 2L * kInner});
  const ExpertsGradients gradients{.out = part_of(step.gradients.out, rank, kTokens),
                                   .x = part_of(*step.gradients.x, rank, kTokens),
                                   .weights = part_of(*step.gradients.weights, rank, kTokens),
                                   .gate_up = part_of(*step.gradients.gate_up, rank, kOwn),
                                   .down = part_of(*step.gradients.down, rank, kOwn)};
  buffer.reserve(std::array{tensors.gate_up.data, tensors.down.data}, true);
  const std::size_t bytes =
      std::max(buffer.plan_experts(tensors).workspace_bytes,
               buffer.plan_experts_backward(tensors, gradients).workspace_bytes);
  // ThreadSanitizer would take longer to zero it than to run the step.
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
  const Workspace workspace{.data = memory.get(), .bytes = bytes};
  buffer.experts(tensors, {}, workspace);
  buffer.experts_backward(tensors, gradients, {}, workspace);
}

void expect_as_alone(const Step& got, int step) {
  const Step alone(step);
  train_alone(alone);
  const auto error = [](const TensorView& one, const TensorView& expected) {
    return relative_error(values_of(one), values_of(expected));
  };
  EXPECT_LT(error(got.tensors.out, alone.tensors.out), 1e-5);
  for (const auto field : {&ExpertsGradients::x, &ExpertsGradients::weights,
                           &ExpertsGradients::gate_up, &ExpertsGradients::down}) {
    EXPECT_LT(error(*(got.gradients.*field), *(alone.gradients.*field)), 1e-5);
  }
}

class Steps : public ::testing::TestWithParam<ep::Transport> {
  DeclaredHosts hosts_{2};
};

TEST_P(Steps, TrainingEqualsOneDevice) {
  for (const ep::Balance balance : {ep::Balance::kExact, ep::Balance::kAuto, ep::Balance::kOff}) {
    std::vector<Step> steps;
    steps.reserve(kSteps);
    for (int step = 0; step < kSteps; ++step) steps.emplace_back(step);
    ep::BufferOptions options = options_for(GetParam());
    options.balance = balance;
    on_ranks(kRanks, options, [&](ep::Buffer& buffer) {
      EXPECT_EQ(buffer.options().transport, GetParam());
      for (const Step& step : steps) train_share(buffer, step);
    });
    for (int step = 0; step < kSteps; ++step) expect_as_alone(steps[step], step);
  }
}

TEST_P(Steps, TheGradientOfXCannotReplaceXBeforeThatIsRead) {
  Step step(0);
  step.gradients.x = step.tensors.x;
  on_ranks(kRanks, options_for(GetParam()), [&](ep::Buffer& buffer) {
    EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"the gradient of x", "overlaps x"},
                       [&] { train_share(buffer, step); }));
  });
}

void send_rows_round(ep::Buffer& buffer) {
  std::mt19937 engine(buffer.rank());
  for (int step = 0; step < kSteps; ++step) {
    const Ids ids = skewed_ids(step, kTokens, engine);
    const Floats x = Floats::random(kType, std::int64_t{kTokens} * kHidden, 1, engine);
    const Floats weights = Floats::random(kType, std::ssize(ids), 1, engine);
    const Floats y(kType, std::int64_t{kTokens} * kHidden);
    const OwnedPlan owned(buffer, ids);
    const ep::DispatchTensors sent{.x = x.view({kTokens, kHidden}),
                                   .weights = weights.view({kTokens, kTopK})};
    buffer.dispatch(owned.plan, sent);
    buffer.combine(owned.plan,
                   {.rows = buffer.combine_rows(),
                    .weights = buffer.row_weights(),
                    .out = y.view({kTokens, kHidden})},
                   {.apply_weights = true});

    std::vector<double> expected(std::size_t{kTokens} * kHidden);
    for (int pick = 0; pick < std::ssize(ids); ++pick) {
      const int token = pick / kTopK;
      const double weight = ids[pick] < 0 ? 0 : element(*sent.weights, token, pick % kTopK);
      for (int column = 0; column < kHidden; ++column) {
        expected[(token * kHidden) + column] += weight * element(sent.x, token, column);
      }
    }
    EXPECT_LT(relative_error(values_of(y.view({kTokens, kHidden})), expected), 1e-6);
  }
}

TEST_P(Steps, RowsAndWeightsComeBack) {
  on_ranks(kRanks, options_for(GetParam()), send_rows_round);
}

// Each rank frees its memory as soon as it knows, whatever its peers are doing.
TEST_P(Steps, CallsThatDifferAreNamedOnEveryRank) {
  on_ranks(kRanks, options_for(GetParam()), [](ep::Buffer& buffer) {
    const Floats x(kType, kHidden);
    const Floats gate_up(kType, std::int64_t{kOwn} * 2 * kInner * kHidden);
    const Floats down(kType, std::int64_t{kOwn} * kHidden * kInner);
    const Floats weights(kType, kTopK);
    const Ids ids(kTopK);
    const ExpertsTensors tensors{.x = x.view({1, kHidden}),
                                 .ids = {ids.data(), DType::kInt32, {1, kTopK}},
                                 .weights = weights.view({1, kTopK}),
                                 .gate_up = gate_up.view({kOwn, std::int64_t{2} * kInner, kHidden}),
                                 .down = down.view({kOwn, kHidden, kInner}),
                                 .out = x.view({1, kHidden})};
    buffer.reserve(std::array{tensors.gate_up.data, tensors.down.data});
    std::vector<std::byte> workspace(buffer.plan_experts(tensors).workspace_bytes);
    const auto differ = [&] {
      if (buffer.rank() == 1) return static_cast<void>(OwnedPlan(buffer, ids));
      buffer.experts(tensors, {}, {.data = workspace.data(), .bytes = workspace.size()});
    };
    EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, {"same call", "plan on rank 1"}, differ));
    EXPECT_NO_THROW(buffer.barrier());
  });
}

INSTANTIATE_TEST_SUITE_P(Buffer, Steps,
                         ::testing::Values(ep::Transport::kSymmetric, ep::Transport::kCollective,
                                           ep::Transport::kHierarchical),
                         [](const auto& test) { return detail::name_of(test.param); });

// Rows go in stages, and a rank sums a slab of columns while its peers still work on the next.
TEST(Overlap, TrainingEqualsOneDevice) {
  const EnvironmentVariable overlap("EVENMOE_OVERLAP", "always");
  const std::array<Step, kSteps> steps{Step(0), Step(1), Step(2)};
  on_ranks(kRanks, options_for(ep::Transport::kSymmetric), [&](ep::Buffer& buffer) {
    for (const Step& step : steps) train_share(buffer, step);
  });
  for (int step = 0; step < kSteps; ++step) expect_as_alone(steps.at(step), step);
}

TEST(Overlap, ARowIsAnnouncedOnlyOnceItAndItsReplicaAreSent) {
  for (const int busiest : {0, 1, 7, 100}) {
    for (const int min_staged : {0, 50}) {
      const detail::Stages stages(busiest, min_staged, /*with_replicas=*/true);
      const int first_replica_row = busiest / 2;
      for (int row = 0; row < busiest; ++row) {
        int sent = 0;
        for (int stage = 0; stage < stages.count(); ++stage) {
          sent += stage < stages.of_rows() && stages.has(stage, row) ? 1 : 0;
          const bool is_there =
              sent > 0 && (row < first_replica_row || stage + 1 == stages.count());
          EXPECT_EQ(row < stages.arrived_after(stage, first_replica_row), is_there);
        }
        EXPECT_EQ(sent, 1);
      }
    }
  }
}

class LatencyPath : public ::testing::TestWithParam<ep::Transport> {};

// Ranks fall behind at random, and the calls alternate between two routings.
TEST_P(LatencyPath, ManyStepsEqualOneDevice) {
  constexpr int kCalls = 10000;
  const std::array<Step, 2> alone{Step(0), Step(4)};
  for (const Step& step : alone) train_alone(step);
  ep::BufferOptions options = options_for(GetParam());
  options.balance = ep::Balance::kAuto;
  on_ranks(kRanks, options, [&](ep::Buffer& buffer) {
    const int rank = buffer.rank();
    std::mt19937 engine(rank);
    const Floats y(kType, std::int64_t{kTokens} * kHidden);
    const auto tensors_of = [&](const Step& step) {
      ExpertsTensors tensors = share_of(step, rank);
      tensors.out = y.view({kTokens, kHidden});
      return tensors;
    };
    // It has reserved no pool, which the other path would refuse.
    const std::size_t bytes = buffer.plan_experts(tensors_of(alone[0])).workspace_bytes;
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
    double worst = 0;
    for (int call = 0; call < kCalls; ++call) {
      if (engine() % 100 == 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
      const Step& step = alone.at(call % 2);
      const ExpertsTensors tensors = tensors_of(step);
      buffer.experts(tensors, {}, {.data = memory.get(), .bytes = bytes});
      worst = std::max(worst, relative_error(values_of(tensors.out),
                                             values_of(part_of(step.tensors.out, rank, kTokens))));
    }
    EXPECT_LT(worst, 1e-5);
  });
}

INSTANTIATE_TEST_SUITE_P(Buffer, LatencyPath,
                         ::testing::Values(ep::Transport::kSymmetric, ep::Transport::kFixed),
                         [](const auto& test) { return detail::name_of(test.param); });

ep::BufferOptions fixed_options() {
  ep::BufferOptions options = options_for(ep::Transport::kFixed);
  options.balance = ep::Balance::kOff;
  return options;
}

void decode_share(ep::Buffer& buffer, const Step& step) {
  const ExpertsTensors tensors = share_of(step, buffer.rank());
  const std::size_t bytes = buffer.plan_experts(tensors).workspace_bytes;
  const auto memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
  buffer.experts(tensors, {}, {.data = memory.get(), .bytes = bytes});
}

// What a graph needs of a link: every call posts the very same messages.
TEST(FixedTransport, NoMessageDependsOnTheCall) {
  using Posted = std::tuple<comm::Direction, int, std::byte*, std::size_t>;
  std::array<std::vector<Posted>, kRanks> posted;
  const std::array<Step, 2> steps{Step(0), Step(4)};
  const auto watch = [&](int rank, std::span<const comm::Message> batch) {
    for (const comm::Message& each : batch)
      posted.at(rank).emplace_back(each.direction, each.peer, each.data, each.bytes);
  };
  on_watched_ranks(kRanks, fixed_options(), watch, [&](ep::Buffer& buffer) {
    std::vector<Posted>& own = posted.at(buffer.rank());
    buffer.barrier();
    const std::vector<Posted> expected = std::exchange(own, {});
    EXPECT_EQ(expected.size(), 2 * 5 * (kRanks - 1));
    for (const Step& step : steps) {
      decode_share(buffer, step);
      EXPECT_EQ(std::exchange(own, {}), expected);
    }
  });
}

// Its peers run as far ahead as its barriers let them.
TEST(Hosts, ASlowRankChangesNothing) {
  const DeclaredHosts hosts(3);
  for (const int slow : {0, 2, 4}) {
    const std::array<Step, 2> steps{Step(slow), Step(kRanks - 1 - slow)};
    on_watched_ranks(
        kRanks, options_for(ep::Transport::kHierarchical),
        [&](int rank, auto /*batch*/) {
          if (rank == slow) std::this_thread::sleep_for(std::chrono::milliseconds(2));
        },
        [&](ep::Buffer& buffer) {
          for (const Step& step : steps) train_share(buffer, step);
          send_rows_round(buffer);
        });
    expect_as_alone(steps[0], slow);
    expect_as_alone(steps[1], kRanks - 1 - slow);
  }
}

/// Rank 4 and its memory go, in place of each batch of the work in turn. Returns their number.
int lose_a_rank_at_each_batch(const ep::BufferOptions& options,
                              const std::function<void(ep::Buffer&, const Step&)>& work) {
  struct Lost : std::exception {};
  constexpr int kVictim = 4;
  for (int last = 0;; ++last) {
    const Step step(1);
    int batches = -1;  // Until the buffer is made.
    bool lost = false;
    std::array<std::string, kRanks> errors;
    on_watched_ranks(
        kRanks, options,
        [&](int rank, auto batch) {
          if (rank != kVictim || batch.empty() || batches < 0) return;
          if (batches++ == last) throw Lost();
        },
        [&](ep::Buffer& buffer) {
          if (buffer.rank() == kVictim) batches = 0;
          try {
            work(buffer, step);
            buffer.barrier();
          } catch (const Lost&) {
            lost = true;
          } catch (const Error& error) {
            EXPECT_EQ(error.code(), ErrorCode::kPeerTimeout);
            errors.at(buffer.rank()) = error.what();
          }
        });
    for (int rank = 0; rank < kRanks; ++rank) {
      const bool named = errors.at(rank).find("rank 4 broke off") != std::string::npos;
      EXPECT_EQ(named, lost && rank != kVictim) << "batch " << last << ": " << errors.at(rank);
    }
    if (!lost) return last;
  }
}

TEST(Hosts, ALostRankEndsEveryWait) {
  const DeclaredHosts hosts(3);
  EXPECT_GE(lose_a_rank_at_each_batch(options_for(ep::Transport::kHierarchical), train_share), 15);
}

TEST(FixedTransport, ALostRankEndsEveryWait) {
  EXPECT_EQ(lose_a_rank_at_each_batch(fixed_options(), decode_share), 4);
}

// Each expert holds its own number, and a copy's gradient is 1.
TEST(Buffer, PrefetchedExpertsSendTheirGradientsHome) {
  std::array<float, std::size_t{kRanks} * kOwn> slots{};
  on_ranks(kRanks, options_for(ep::Transport::kSymmetric), [&](ep::Buffer& buffer) {
    const int rank = buffer.rank();
    std::mt19937 engine(rank);
    std::array<float, kExperts + kOwn> weights{};
    std::iota(weights.begin(), weights.end(), 0.0F);
    for (int step = 0; step < kSteps; ++step) {
      const OwnedPlan owned(buffer, skewed_ids(step, kTokens, engine));
      const Ids copies = OwnedPlan::values(owned.plan.experts_to_copy);
      EXPECT_GT(std::ranges::count(copies, step * kOwn), 0);
      buffer.prefetch(owned.plan.experts_to_copy,
                      std::array{TensorView(weights.data(), kType, {kExperts + kOwn, 1})});
      for (int slot = 0; slot < kOwn; ++slot) {
        const int expert = copies[(rank * kOwn) + slot];
        if (expert < 0) continue;
        EXPECT_EQ(weights.at(kExperts + slot), expert);
        slots.at((rank * kOwn) + slot) += 1;
      }

      std::array<float, kOwn> sums{};
      const ep::Gradients gradients{.experts = {sums.data(), kType, {kOwn, 1}},
                                    .slots = {slots.data(), kType, {kRanks, kOwn, 1}}};
      buffer.reduce_gradients(owned.plan.experts_to_copy, std::span(&gradients, 1));
      for (int own = 0; own < kOwn; ++own) {
        EXPECT_EQ(sums.at(own), std::ranges::count(copies, (rank * kOwn) + own));
      }
    }
  });
}

}  // namespace
}  // namespace evenmoe::testing
