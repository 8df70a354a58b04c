// Every kind of collective, and its result worked out serially.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "evenmoe/collective.hpp"

namespace evenmoe::testing {

using comm::Collective;
using comm::ReduceOp;
using enum comm::CollectiveType;
using Values = std::vector<std::int32_t>;

inline Values values_of(int seed, std::size_t count) {
  std::mt19937 engine(seed);
  Values values(count);
  for (std::int32_t& value : values) value = std::uniform_int_distribution(-99, 99)(engine);
  return values;
}

inline std::int32_t reduced(const Values& terms, ReduceOp op) {
  const auto reduce = [&](auto step) {
    return std::accumulate(terms.begin() + 1, terms.end(), terms.front(), step);
  };
  switch (op) {
    case ReduceOp::kSum: return reduce(std::plus());
    case ReduceOp::kAvg: return reduce(std::plus()) / static_cast<int>(terms.size());
    case ReduceOp::kProduct: return reduce(std::multiplies());
    case ReduceOp::kMin: return std::ranges::min(terms);
    case ReduceOp::kMax: return std::ranges::max(terms);
    case ReduceOp::kAnd: return reduce(std::bit_and());
    case ReduceOp::kOr: return reduce(std::bit_or());
    case ReduceOp::kXor: return reduce(std::bit_xor());
  }
  return 0;
}

/// One rank's part in a collective of [2, width] slices, worked out serially.
struct Serial {
  Serial(const Collective& collective, int rank, int width) {
    const auto& [root, op, axis, outside] = collective.options();
    const comm::CollectiveType type = collective.type();
    std::vector<int> holders = collective.team();
    if (outside || (type == kSendRecv && holders.size() == 2)) std::erase(holders, *root);
    const auto count = static_cast<int>(holders.size());
    const auto own = static_cast<int>(std::ranges::find(holders, rank) - holders.begin());
    const bool from_root = type == kBroadcast || type == kSendRecv || type == kScatter;
    const bool scatters = type == kScatter || type == kReduceScatter;
    const std::size_t size = std::size_t{2} * width * (scatters ? count : 1);
    if (scatters && axis != 1) input_rows *= count;

    std::vector<Values> inputs;
    for (const int sender : from_root ? std::vector{*root} : holders) {
      inputs.push_back(values_of(sender, size));
      if (sender == rank) input = inputs.back();
    }
    if (from_root || !root ? own == count : rank != *root) return;
    Values whole;
    for (std::size_t at = 0; op && at < size; ++at) {
      Values terms;
      for (const Values& term : inputs) terms.push_back(term[at]);
      whole.push_back(reduced(terms, *op));
    }
    for (std::size_t index = 0; !op && index < inputs.size(); ++index) {
      whole.insert(whole.end(), inputs[index].begin(), inputs[index].end());
    }
    if (type == kGather || type == kAllgather) output_rows *= count;
    const int run = axis == 1 ? width : 2 * width;
    for (int at = 0; at < std::ssize(whole); ++at) {
      if (!scatters || at / run % count == own) output.push_back(whole[at]);
    }
  }

  Values input;
  Values output;
  int input_rows = 2;
  int output_rows = 2;
};

inline std::vector<Collective> every_collective(const std::vector<int>& team) {
  std::vector<Collective> all;
  const auto add = [&](comm::CollectiveType type, const comm::CollectiveOptions& options) {
    all.emplace_back(type, team, options);
  };
  add(kAllgather, {});
  for (int op = 0; op <= static_cast<int>(ReduceOp::kXor); ++op) {
    add(kAllreduce, {.op = static_cast<ReduceOp>(op)});
  }
  for (const int axis : {0, 1}) add(kReduceScatter, {.op = ReduceOp::kSum, .scattered_axis = axis});
  for (const int root : {team.front(), team.back()}) {
    if (team.size() <= 2) add(kSendRecv, {.root = root});
    for (const bool outside : {false, team.size() > 1}) {
      for (const auto type : {kBroadcast, kGather, kScatter}) {
        add(type, {.root = root, .root_outside = outside});
      }
      add(kReduce, {.root = root, .op = ReduceOp::kAvg, .root_outside = outside});
    }
  }
  return all;
}

}  // namespace evenmoe::testing
