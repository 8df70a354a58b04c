// Searches among a Layout's groups.
#pragma once

#include <algorithm>
#include <span>

#include "core/layout.hpp"

namespace evenmoe::detail::cpu {

/// The groups that have rows.
inline std::span<const Group> live_groups(const Layout& layout) {
  const std::span<const Group> all(layout.groups, layout.max_groups);
  return {all.begin(),
          std::ranges::partition_point(all, [](const Group& group) { return group.rows > 0; })};
}

inline std::span<const Group> groups_from(const Layout& layout, WeightSource source) {
  const auto groups = std::ranges::equal_range(live_groups(layout), source, {}, &Group::source);
  return {groups.begin(), groups.end()};
}

/// The row after the last of these groups.
inline int end_row(std::span<const Group> groups) {
  return groups.empty() ? 0 : groups.back().first_row + groups.back().rows;
}

/// An expert's group, among live ones that ascend by expert; one without rows if it has none.
inline Group group_of(std::span<const Group> groups, int expert) {
  const auto found = std::ranges::lower_bound(groups, expert, {}, &Group::weight_index);
  return found != groups.end() && found->weight_index == expert ? *found : Group{};
}

}  // namespace evenmoe::detail::cpu
