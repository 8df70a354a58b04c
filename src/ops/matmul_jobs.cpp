#include "ops/matmul_jobs.hpp"

#include <algorithm>

#include "core/message.hpp"
#include "ops/choose_kernel.hpp"

namespace evenmoe::detail {
namespace {

constexpr int kInvariantBlockM = 128;
constexpr int kLeastSplitDepth = 32;

template <class T>
T* data_of(const std::optional<TensorView>& view) {
  return view ? view->data<T>() : nullptr;
}

/// The picks of each output row, or 0 if the output is the product's rows as they are. Zeroing
/// the unused rows is a scatter of every row to itself.
int picks_of(const MatmulTensors& tensors, const MatmulOptions& options) {
  if (tensors.scatter) return options.top_k;
  return options.zero_unused_rows && tensors.offs ? 1 : 0;
}

bool writes_by_slot(const MatmulTensors& tensors, const MatmulOptions& options) {
  return tensors.scatter && options.settings.fused_scatter;
}

MatmulJob matmul_of(const MatmulProblem& problem, const Layout& layout,
                    const MatmulTensors& tensors, const MatmulOptions& options) {
  MatmulJob job{.layout = layout,
                .max_rows = problem.rows,
                .expected_group_rows = ceil_div(problem.rows, layout.max_groups),
                .input = problem.input.elements,
                .input_rows = problem.inputs,
                .input_encoding = problem.input.encoding,
                .slots_per_input = tensors.gather ? options.top_k : 0,
                .weights = problem.weights,
                .bias = as_matrix(tensors.bias),
                .activation = options.activation.value_or(kNoActivation),
                .terms = {.betas = as_matrix(tensors.betas),
                          .gammas = as_matrix(tensors.gammas),
                          .alpha = options.out_alpha},
                .output_dtype = tensors.out.dtype(),
                .width = problem.width,
                .depth = problem.depth,
                .tuning = options.settings.tuning};
  if (problem.mode == MatmulMode::kPlain) std::swap(job.bias.row_stride, job.bias.column_stride);
  job.bitwise_invariance = options.settings.bitwise_invariance;
  if (job.bitwise_invariance && job.tuning.block_m == 0) {
    job.tuning.block_m = kInvariantBlockM;
  }
  return job;
}

OutputEncoder encoder_of(const MatmulTensors& tensors, const MatmulOptions& options) {
  return {.expected_scale = data_of<float>(tensors.expected_scale),
          .actual_scale = data_of<float>(tensors.actual_scale),
          .checksum = data_of<std::uint32_t>(tensors.checksum),
          .mx_scales = data_of<std::uint8_t>(tensors.out_scales),
          .saturate = options.saturate_inf};
}

/// Kernel choice looks at which of a job's pointers are null, and an Arena that only measures gives
/// nothing else. So an array that it lacks points to this, which no job that runs can hold.
template <class T>
T* take_or_mark(Arena& arena, std::size_t count) {
  alignas(Arena::kAlignment) static T mark;
  T* array = arena.take<T>(count);
  return array != nullptr ? array : &mark;
}

/// A depth of 0 has no splits, which leaves the epilogue alone to run.
void write_partials(const Checker& check, Arena& arena, int split_k, MatmulJob& job) {
  job.splits = std::min(split_k, ceil_div(job.depth, kLeastSplitDepth));
  const std::int64_t sums = std::int64_t{job.max_rows} * job.channels();
  if (job.splits > 0 && sums > (std::int64_t{1} << 58) / job.splits) {
    check.fail("split_k", "leave partial sums that memory can hold", concat(split_k),
               ErrorCode::kInapplicable);
  }
  job.partials = take_or_mark<float>(arena, sums * job.splits);
}

/// Has the matmul round its rows into the arena as `finish` will round their sums.
void write_rows(Arena& arena, std::int64_t rows, MatmulJob& job, FinishJob& finish) {
  job.output = arena.take(rows * job.width * size_of(job.output_dtype));
  job.encoder = finish.encoder;
  if (job.encoder.mx_scales != nullptr) {
    job.encoder.mx_scales = take_or_mark<std::uint8_t>(arena, rows * ceil_div(job.width, kMxBlock));
  }
  if (finish.top_k > 1) {
    job.encoder.checksum = nullptr;
  } else {
    // The finish only copies, and sees the results after rounding.
    finish.encoder.actual_scale = nullptr;
    finish.encoder.checksum = nullptr;
  }
}

Kernel checked_kernel(const Checker& check, const MatmulJob& job, Kernel requested) {
  const DeviceInfo& device = check.backend().info();
  const Kernel kernel = choose_kernel(job, device, requested, check);
  if (job.max_rows == 0) return kernel;
  const auto plan = family_of(kernel).plan(job, device);
  if (const auto* bad = std::get_if<BadSetting>(&plan))
    check.fail(bad->setting, bad->expected, bad->actual, ErrorCode::kInapplicable);
  return kernel;
}

CombineJob combine_of(const FinishJob& finish) {
  const MatmulJob& job = finish.matmul;
  return {.rows = job.output,
          .slot_row = job.layout.slot_row,
          .out = {.data = finish.out,
                  .row_stride = job.width,
                  .column_stride = 1,
                  .dtype = job.output_dtype},
          .tokens = finish.rows,
          .top_k = finish.top_k,
          .width = job.width};
}

}  // namespace

GroupsJob prepare_groups(Arena& arena, const MatmulProblem& problem, const MatmulTensors& tensors,
                         const MatmulOptions& options) {
  GroupsJob job{.ends = as_matrix(tensors.offs),
                .experts = std::max(problem.weights.experts, 1),
                .max_rows = problem.rows,
                .slot_row = as_matrix(tensors.scatter),
                .slots = problem.slots};
  Layout& layout = job.layout;
  layout.max_groups = std::max(max_groups(job.max_rows, job.experts), 1);
  layout.groups = arena.take<Group>(layout.max_groups);
  layout.claims = arena.take<std::uint32_t>(kClaimCounters);
  if (tensors.gather || writes_by_slot(tensors, options)) {
    job.row_slot = as_matrix(tensors.gather ? tensors.gather : tensors.scatter_inverse);
    layout.row_slot = arena.take<std::int32_t>(job.max_rows);
  }
  if (tensors.scatter || (picks_of(tensors, options) > 0 && !tensors.gather)) {
    layout.slot_row = arena.take<std::int32_t>(job.slots);
  }
  return job;
}

MatmulJobs prepare_jobs(const Checker& check, Arena& arena, const MatmulProblem& problem,
                        const MatmulTensors& tensors, const MatmulOptions& options) {
  const Backend& backend = check.backend();
  const MatmulSettings& settings = options.settings;
  MatmulJobs jobs{.groups = prepare_groups(arena, problem, tensors, options)};
  MatmulJob& job = jobs.matmul = matmul_of(problem, jobs.groups.layout, tensors, options);
  job.scratch = arena.take(backend.matmul_scratch_bytes());
  FinishJob finish{.top_k = picks_of(tensors, options),
                   .rows = problem.outputs,
                   .out = tensors.out.data(),
                   .encoder = encoder_of(tensors, options)};
  if (finish.top_k > 0 && tensors.gather && !tensors.scatter) {
    job.layout.slot_row = arena.take<std::int32_t>(job.max_rows);
    jobs.unused_rows = {.ends = jobs.groups.ends,
                        .experts = jobs.groups.experts,
                        .max_rows = job.max_rows,
                        .slots = job.max_rows,
                        .layout = job.layout};
  }

  const bool splits = settings.split_k > 1 || job.depth == 0;
  job.output_by_slot = !splits && writes_by_slot(tensors, options);
  const bool direct = !splits && (!tensors.scatter || (job.output_by_slot && finish.top_k == 1));
  if (splits) {
    write_partials(check, arena, settings.split_k, job);
  } else if (direct) {
    job.output = finish.out;
    job.encoder = finish.encoder;
  } else {
    write_rows(arena, job.output_by_slot ? problem.slots : problem.rows, job, finish);
  }

  const bool has_output = problem.outputs > 0 && problem.width > 0;
  jobs.multiplies = has_output && job.max_rows > 0 && job.depth > 0;
  // Without rows, kernel choice asks only that a forced kernel is one of the device's.
  jobs.kernel = checked_kernel(check, jobs.multiplies ? job : MatmulJob{}, settings.kernel);
  if (!has_output || (direct && finish.top_k == 0)) return jobs;
  finish.matmul = job;
  if (!splits && !direct && !job.output_by_slot && job.encoder.plain() && finish.encoder.plain() &&
      !is_fp8(job.output_dtype)) {
    jobs.combine = combine_of(finish);
  } else {
    jobs.finish = finish;
  }
  return jobs;
}

void MatmulJobs::run(const Backend& backend, Stream stream) const {
  if (unused_rows) backend.run(*unused_rows, stream);
  if (multiplies) backend.matmul(matmul, kernel, stream);
  if (finish) backend.run(*finish, stream);
  if (combine) backend.run(*combine, stream);
}

}  // namespace evenmoe::detail
