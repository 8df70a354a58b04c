// The kernels differ only while a matmul's time is that of reading its weights. A lower tile starts
// sooner; but a group that outgrows it passes over its weights again, from L2. The constants are
// an H100's, and docs/performance.md says how well they hold.
#include "ops/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/sm90/tiles.hpp"

namespace evenmoe::detail {
namespace {

using sm90::Operands;

constexpr double kBytesPerMicrosecond = 3e6;
/// The host knows only a group's mean rows. Counting on this much more allows for skew.
constexpr double kSkew = 1.5;
/// Past this many passes the tensor cores are the limit, and the wide kernel uses them best.
constexpr double kMaxPasses = 4;

double bytes_per_weight(Operands operands) {
  if (operands == Operands::kMxfp4) return 0.5 + (1.0 / kMxBlock);
  return operands == Operands::kPlain ? 2 : 1;
}

/// The microseconds to read the weights once, if every pick that can has an expert of its own.
double reading_time(const MatmulJob& job) {
  return bytes_per_weight(sm90::operands_of(job)) * job.layout.max_groups * job.channels() *
         job.depth / kBytesPerMicrosecond;
}

}  // namespace

Kernel fastest_hopper_kernel(const MatmulJob& job) {
  const Operands operands = sm90::operands_of(job);
  const double reading = reading_time(job);
  const double rows = (kSkew * job.expected_group_rows) + std::sqrt(job.expected_group_rows);
  // As a share of the first pass. Most of it hides behind other tiles' reading, but expanding the
  // weights does not.
  const bool expands = operands == Operands::kMxfp4 || operands == Operands::kFp8Weights;
  const double further_pass = expands ? 0.5 : 0.05;

  // With one block an SM, the wide kernel has too few warps to expand MXFP4 at the
  // memory's speed.
  Kernel best = Kernel::kHopperWide;
  double least = 4 + (reading * (operands == Operands::kMxfp4 ? 1.3 : 1));
  const auto consider = [&](Kernel kernel, double start) {
    const double passes = std::max(rows / sm90::schedule_of(operands, kernel).tile.n, 1.0);
    const double time = start + (reading * (1 + (further_pass * (passes - 1))));
    if (passes > kMaxPasses || time > least) return;
    best = kernel;
    least = time;
  };
  consider(Kernel::kHopperMedium, 2);
  consider(Kernel::kHopperNarrow, 0);
  return best;
}

bool token_kernel_is_fastest(const MatmulJob& job) { return job.max_rows == job.picks.top_k; }

bool own_sort_pays(const MatmulJob& job) {
  // It saves a launch; but its blocks then take fixed shares of the tiles, where otherwise they
  // claim them. Plain weights are read about 5% more slowly so, and MXFP4 no more slowly.
  constexpr double kBreakEvenMicroseconds = 45;
  return sm90::operands_of(job) != Operands::kPlain || reading_time(job) < kBreakEvenMicroseconds;
}

bool sorting_input_pays(const MatmulJob& job) {
  // Gathering slows each channel's product a little, and writing a row costs the same for any.
  constexpr int kBreakEvenChannels = 4096;
  return job.channels() >= kBreakEvenChannels;
}

}  // namespace evenmoe::detail
