// Each expert owns a stretch of a line, as long as its popularity. A pick throws a point at the
// line with the token's earlier picks cut out. None is rejected, so any skew takes the same time.
#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "layer/estimate.hpp"
#include "ops/check.hpp"

namespace evenmoe::detail {
namespace {

/// The last stretch that starts at or before a point. Without branches, which a random point
/// would defeat.
int stretch_at(const std::vector<std::uint64_t>& starts, std::uint64_t point) {
  std::size_t first = 0;
  for (std::size_t count = starts.size(); count > 1; count -= count / 2) {
    first += starts[first + (count / 2)] <= point ? count / 2 : 0;
  }
  return static_cast<int>(first);
}

}  // namespace

void draw_routing(const TensorView& popularity, std::uint64_t seed, const TensorView& ids) {
  const Checker check("draw_routing", "the host", Device::cpu());
  check.tensor("popularity", popularity, DType::kInt64, {{"E"}});
  check.contiguous("popularity", popularity);
  check.tensor("ids", ids, DType::kInt32, {{"T"}, {"K"}});
  check.contiguous("ids", ids);
  const std::int64_t experts = popularity.size(0);
  check.range("experts (E)", experts, 1, kMaxExperts);
  check.range("top_k (K)", ids.size(1), 1, std::min<std::int64_t>(experts, ep::kMaxTopK));
  const auto* const lengths = popularity.data<const std::int64_t>();
  std::vector<std::uint64_t> starts(experts);
  std::uint64_t line = 0;
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    check.range("each popularity", lengths[expert], 1, kMaxPopularity);
    starts[expert] = line;
    line += lengths[expert];
  }

  std::mt19937_64 random(seed);  // Its numbers, unlike a distribution's, are the same everywhere.
  auto* out = ids.data<std::int32_t>();
  const auto top_k = static_cast<int>(ids.size(1));
  std::array<int, ep::kMaxTopK> storage{};
  int* const picked = storage.data();  // Ascending.
  for (std::int64_t token = 0; token < ids.size(0); ++token) {
    std::uint64_t left = line;
    for (int pick = 0; pick < top_k; ++pick) {
      std::uint64_t point = random() % left;
      for (int index = 0; index < pick; ++index) {
        const std::uint64_t passed = starts[picked[index]] <= point ? 1 : 0;
        point += passed * lengths[picked[index]];
      }
      int expert = stretch_at(starts, point);
      *out++ = expert;
      left -= lengths[expert];
      for (int index = 0; index < pick; ++index) {
        const int lower = std::min(picked[index], expert);
        expert = std::max(picked[index], expert);
        picked[index] = lower;
      }
      picked[pick] = expert;
    }
  }
}

}  // namespace evenmoe::detail
