#include <algorithm>
#include <map>
#include <span>

#include "core/backend.hpp"
#include "core/math.hpp"
#include "core/message.hpp"
#include "support.hpp"

namespace evenmoe::testing {
namespace {

using detail::Group;

constexpr std::int32_t kUnwritten = -7;

struct Case {
  int tokens;
  int top_k;
  int experts;
  int padding;
};

void check_sort(const Case& shape, const std::vector<std::int64_t>& ids, int threads) {
  const auto slots = static_cast<int>(ids.size());
  std::vector<Group> groups(detail::max_groups(slots, shape.experts), {.rows = kUnwritten});
  std::vector<std::int32_t> row_slot(slots + (shape.experts * (shape.padding - 1)), kUnwritten);
  std::vector<std::int32_t> slot_row(slots, kUnwritten);
  std::vector<std::int32_t> scratch(detail::sort_scratch_size(shape.experts) + 1, kUnwritten);
  detail::cpu_backend().run(
      detail::SortJob{.ids = detail::as_matrix(
                          TensorView(ids.data(), DType::kInt64, {shape.tokens, shape.top_k})),
                      .slots = slots,
                      .top_k = shape.top_k,
                      .experts = shape.experts,
                      .layout = {.groups = groups.data(),
                                 .row_slot = row_slot.data(),
                                 .slot_row = slot_row.data(),
                                 .max_groups = static_cast<int>(groups.size()),
                                 .padding = shape.padding},
                      .scratch = scratch.data()},
      {.threads = threads});
  EXPECT_EQ(scratch.back(), kUnwritten);

  std::map<std::int64_t, std::vector<int>> slots_of;
  for (int slot = 0; slot < slots; ++slot) {
    if (ids[slot] >= 0 && ids[slot] < shape.experts) slots_of[ids[slot]].push_back(slot);
  }
  std::vector<std::int32_t> expected_row_slot(row_slot.size(), kUnwritten);
  std::vector<std::int32_t> expected_slot_row(slots, -1);
  auto group = groups.begin();
  int row = 0;
  for (const auto& [expert, members] : slots_of) {
    ASSERT_EQ(group->first_row, row);
    ASSERT_EQ(group->rows, std::ssize(members));
    ASSERT_EQ(group->weight_index, expert);
    ASSERT_EQ(group->source, detail::WeightSource::kParameters);
    for (const int slot : members) {
      expected_row_slot[row] = slot;
      expected_slot_row[slot] = row++;
    }
    row = detail::round_up(row, shape.padding);
    ++group;
  }
  EXPECT_TRUE(std::all_of(group, groups.end(), [&](const Group& unused) {
    return unused.first_row == row && unused.rows == 0;
  }));
  EXPECT_EQ(row_slot, expected_row_slot);
  EXPECT_EQ(slot_row, expected_slot_row);
}

TEST(Layout, IsTheStableSortOfTheLiveSlots) {
  std::mt19937 engine(5);
  for (const Case shape :
       {Case{1, 1, 1, 1}, Case{1, 8, 128, 1}, Case{77, 3, 5, 16}, Case{9001, 8, 64, 7},
        Case{50, 2, kMaxExperts, 4}, Case{40000, 8, kMaxExperts, 1}}) {
    std::uniform_int_distribution<std::int64_t> uniform(-1, shape.experts);
    std::vector<std::int64_t> ids(static_cast<std::size_t>(shape.tokens) * shape.top_k);
    // The lesser of two draws crowds the low experts.
    std::ranges::generate(ids, [&] { return std::min(uniform(engine), uniform(engine)); });
    ids.back() = shape.experts - 1;
    for (const int threads : {1, 3, 16}) {
      SCOPED_TRACE(detail::concat(shape.tokens, " tokens, ", shape.experts, " experts, ", threads,
                                  " threads"));
      check_sort(shape, ids, threads);
    }
  }
}

TEST(Layout, HasOnlyEmptyGroupsWhenEveryIdIsSkipped) {
  // The last id would be expert 1 if it were cut to 32 bits.
  check_sort({2, 2, 4, 8}, {-1, 4, 1 << 30, (std::int64_t{1} << 32) + 1}, 1);
}

}  // namespace
}  // namespace evenmoe::testing
