#pragma once

#include "evenmoe/ep.hpp"
#include "support.hpp"
#include "team_support.hpp"

namespace evenmoe::testing {

using Ids = std::vector<std::int32_t>;

inline void on_ranks(int ranks, const ep::BufferOptions& options,
                     const std::function<void(ep::Buffer&)>& work) {
  std::vector<std::jthread> threads;
  for (const auto& team : comm::make_thread_team(ranks)) {
    threads.emplace_back([&, team] {
      ep::Buffer buffer(team, options);
      work(buffer);
      buffer.destroy();
    });
  }
}

/// The same with Watched links, which also give `watch` their rank. No buffer waits for its peers
/// as it goes.
inline void on_watched_ranks(int ranks, const ep::BufferOptions& options,
                             const std::function<void(int, std::span<const comm::Message>)>& watch,
                             const std::function<void(ep::Buffer&)>& work) {
  std::vector<std::jthread> threads;
  for (const auto& team : comm::make_thread_team(ranks)) {
    threads.emplace_back([&, team] {
      ep::Buffer buffer(std::make_shared<Watched>(team, std::bind_front(watch, team->rank())),
                        options);
      work(buffer);
    });
  }
}

/// A plan, and the memory behind it.
class OwnedPlan {
 public:
  OwnedPlan(ep::Buffer& buffer, const Ids& ids) {
    const ep::BufferOptions& options = buffer.options();
    const int slots = options.slots.value_or(0);
    const int groups = options.experts + slots;
    plan = {.dst = take({std::int64_t{options.max_tokens} * options.top_k}),
            .cu_seqlens = take({groups}),
            .experts_to_copy = take({buffer.ranks(), slots}),
            .zero_fill_ranges = take({groups, 2}),
            .remote_stats = take({2}),
            .dup_groups = take({buffer.capacity(), 3}),
            .dup_loffs = take({buffer.capacity()}),
            .dup_counts = take({2})};
    buffer.plan({ids.data(), DType::kInt32, {std::ssize(ids) / options.top_k, options.top_k}},
                plan);
  }

  static Ids values(const TensorView& view) {
    return {view.data<std::int32_t>(), view.data<std::int32_t>() + view.numel()};
  }

  ep::Plan plan;

 private:
  TensorView take(std::initializer_list<std::int64_t> shape) {
    const std::int64_t count = TensorView(nullptr, DType::kInt32, shape).numel();
    return {arrays_.emplace_back(count, 0x7EADBEEF).data(), DType::kInt32, shape};
  }

  std::vector<Ids> arrays_;
};

}  // namespace evenmoe::testing
