// A kernel family is one way to run the grouped matmul. Each backend lists its own, in
// families.cpp, and kernel choice knows nothing else of them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "core/jobs/backward.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::detail {

namespace gpu {
struct Launchers;
}

/// What a family needs and a job lacks, as in "hopper_wide, which needs ...". Empty if nothing.
using Unmet = std::string_view;

template <class Job>
constexpr Unmet supports_all(const Job& /*job*/) {
  return {};
}

/// The job with contiguous, aligned rows, to tell whether its own decide which kernel takes it.
inline MatmulJob with_usual_rows(MatmulJob job) {
  job.input = {.row_stride = job.depth, .column_stride = 1, .dtype = job.input.dtype};
  job.input_rows = 1;
  return job;
}

/// The work round a matmul that a family takes over, or has arranged its way.
struct Fusions {
  bool sorts_picks = false;       ///< It should be given MatmulJob::picks.
  bool quantizes_output = false;  ///< It can fill MatmulJob::quantized.
  bool sorted_input = false;      ///< Quantised rows should be written once a pick, not gathered.
  /// Where the job's rows are rounded from a scale each, it is faster on their codes; see
  /// MatmulJob::input_interleaved.
  bool interleaved_input = false;
  bool adds_update = false;  ///< It takes the job's MatmulJob::update.
  bool routes = false;       ///< It takes the job's Picks::route.
};

constexpr Fusions no_fusions(const MatmulJob& /*job*/) { return {}; }

/// What a family would launch.
struct LaunchPlan {
  int tile_rows = 0;
  int tile_channels = 0;
  int tile_depth = 0;
  std::int64_t grid = 0;
};

/// A field of Tuning that a family cannot honour, in the words that Checker::fail takes.
struct BadSetting {
  std::string setting;
  std::string expected;
  std::string actual;
};

/// All but `launch` are pure functions of a job's shapes, strides and alignments, and are compiled
/// into every build, so that kernel choice is tested without a GPU.
struct KernelFamily {
  Kernel kernel;
  std::string_view name;
  /// It runs only the whole forward pass of experts(), from the picks and without a Layout.
  bool whole_layer = false;
  /// Of a whole-layer family: a call that forces this other one may get it too, by its cost.
  Kernel part_of = Kernel::kAuto;
  /// The GPUs that it runs on, by compute capability.
  int min_capability = 0;
  int max_capability = INT32_MAX;

  Unmet (*supports)(const MatmulJob&) = supports_all;
  /// Of a whole-layer family, for a supported job: what this very device lacks.
  Unmet (*fits)(const MatmulJob&, const DeviceInfo&) = nullptr;
  Unmet (*supports_gradient)(const WeightGradientJob&) = supports_all;
  bool takes_code_tiles = false;  ///< See WeightGradientJob::of_codes.
  bool rounds_by_expert = false;  ///< See GradientOutput::rounded.
  bool overlaps = false;          ///< Its jobs may have an Overlap, and its matmuls Columns.
  /// "auto" takes the cheapest of a device's families that support the job, and the first of
  /// equals. Infinity means never.
  double (*cost)(const MatmulJob&, const DeviceInfo&) = nullptr;
  Fusions (*fusions)(const MatmulJob&) = no_fusions;
  /// Of a supported job. Null for a whole layer.
  std::variant<LaunchPlan, BadSetting> (*plan)(const MatmulJob&, const DeviceInfo&) = nullptr;
  /// Null on the CPU, where the families share their code and differ in the vector routines.
  const gpu::Launchers* launch = nullptr;
};

}  // namespace evenmoe::detail
