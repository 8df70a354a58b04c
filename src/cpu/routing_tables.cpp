// routing()'s view of a Layout.
#include <algorithm>
#include <span>

#include "core/math.hpp"
#include "cpu/elements.hpp"
#include "cpu/kernels.hpp"

namespace evenmoe::detail::cpu {
namespace {

void fill_table(const RoutingTablesJob& job, const TileTable& table) {
  const std::span groups(job.layout.groups, job.layout.max_groups);
  auto next = groups.begin();
  int total = 0;
  for (int expert = 0; expert < job.experts; ++expert) {
    const bool named = next != groups.end() && next->weight_index == expert;
    const int tiles = named ? ceil_div((next++)->rows, table.height) : 0;
    table.offsets[expert] = total;
    if (table.counts != nullptr) table.counts[expert] = tiles;
    for (int tile = 0; table.map != nullptr && tile < tiles; ++tile) {
      table.map[total + tile] = tile_entry(tile, expert);
    }
    total += tiles;
  }
  table.offsets[job.experts] = total;
  if (table.map != nullptr) std::fill(table.map + total, table.map + job.tiles, -1);
}

}  // namespace

void run(const RoutingTablesJob& job, Stream /*stream*/) {
  for (const TileTable& table : job.tables) fill_table(job, table);
  const int rows = job.rows();
  std::int32_t* const row_slot = job.layout.row_slot;
  std::fill(row_slot + rows, row_slot + job.slots, -1);
  for (int row = 0; row < job.slots; ++row) {
    set_float(job.row_weights, row, 0, row < rows ? job.slot_weights[row_slot[row]] : 0);
  }
}

}  // namespace evenmoe::detail::cpu
