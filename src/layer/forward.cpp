#include <cstdint>
#include <utility>

#include "layer/passes.hpp"
#include "layer/ranks.hpp"
#include "ops/choose_kernel.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail::layer {

struct Forward::Memory {
  Rows rows;
  RowSource activation;
  RowSource outputs;  ///< The experts'.
  QuantizedRows quantized_x;
  RowSource rounded_x;  ///< In its place, if gate_up takes rounded rows.
  QuantizedRows quantized_activation;
  std::size_t bytes = 0;
};

namespace {

Fusions fusions(const MatmulJob& job, Kernel kernel) { return family_of(kernel).fusions(job); }

/// Has x quantised after the sort, a row for each pick, where the down projection will write.
void quantize_into_sorted_rows(MatmulJob& gate_up, QuantizeJob& quantize, void* place) {
  auto* const elements = static_cast<std::uint8_t*>(place);
  const std::int64_t bytes = std::int64_t{gate_up.max_rows} * gate_up.depth;
  read_quantized(
      gate_up, {.elements = elements,
                .scales = place == nullptr ? nullptr : reinterpret_cast<float*>(elements + bytes)});
  quantize.to.first = gate_up.stored_input();
  quantize.layout = gate_up.layout;
  quantize.top_k = gate_up.slots_per_input;
  quantize.follows_sort = false;
  gate_up.slots_per_input = 0;
  gate_up.input_rows = gate_up.max_rows;
}

/// Has a job quantise the Layout's rows, each with its group's static scale if there are any.
void quantize_by_group(QuantizeJob& quantize, const Projection& projection, const Rows& rows) {
  quantize.layout = rows.layout;
  quantize.static_scales = as_matrix(projection.weights.input_scales);
  quantize.to.rows = rows.max_rows;
}

}  // namespace

Forward::Memory Forward::carve(Workspace workspace) const {
  Arena arena(workspace);
  Memory memory{.rows = take_rows(arena)};
  const int rows = memory.rows.max_rows;
  memory.activation = take_matrix(arena, rows, sizes_.inner, request_.x.dtype());
  memory.outputs = take_results(arena, memory.rows);
  if (request_.precision.x != Format::kNone) {
    const std::int64_t tokens = ranks_ != nullptr ? ranks_->max_tokens() : request_.x.size(0);
    const std::int64_t count = request_.quantizes_picks() ? rows : tokens;
    if (request_.gate_up.takes_rounded_rows()) {
      memory.rounded_x = take_matrix(arena, count, sizes_.hidden, request_.x.dtype());
    } else if (!request_.quantized_x) {
      memory.quantized_x = take_quantized(arena, count, sizes_.hidden);
    }
  }
  if (request_.precision.activation != Format::kNone && !request_.down.takes_rounded_rows()) {
    memory.quantized_activation = take_quantized(arena, rows, sizes_.inner);
  }
  memory.bytes = arena.bytes();
  return memory;
}

ForwardJobs Forward::describe(const Memory& memory) const {
  const Precision& precision = request_.precision;
  const SortJob& sort = memory.rows.sort;
  ForwardJobs jobs{
      .gate_up = forward_matmul(memory.rows, rows_of(request_.x), request_.gate_up,
                                memory.activation, request_.activation),
      .down = forward_matmul(memory.rows, memory.activation, request_.down, memory.outputs),
      .plan = {.workspace_bytes = memory.bytes}};
  MatmulJob& gate_up = jobs.gate_up;
  MatmulJob& down = jobs.down;
  if (request_.pre_activation) gate_up.pre_activation = request_.pre_activation->data();
  gate_up.scale_format = down.scale_format = precision.scales;
  down.follows_matmul = true;
  if (ranks_ == nullptr && take_layer_kernel(jobs, sort)) return jobs;

  if (precision.x != Format::kNone) quantize_x(jobs, memory);
  if (ranks_ != nullptr && request_.x.dtype() == DType::kFloat16) {
    // Rows travel weighted, since an expert's output may overflow fp16 where its share does not.
    down.terms.gammas = ranks_->row_weights().matrix;
  }
  choose_kernels(jobs, memory);
  if (ranks_ != nullptr) return jobs;

  if (jobs.quantize_x && fusions(gate_up, jobs.plan.gate_up).sorted_input) {
    quantize_into_sorted_rows(gate_up, *jobs.quantize_x, down.output);
  }
  if (precision.x == Format::kNone && fusions(gate_up, jobs.plan.gate_up).sorts_picks &&
      fusions(down, jobs.plan.down).sorts_picks) {
    gate_up.picks = down.picks = {.ids = sort.ids, .top_k = sort.top_k};
  }
  return jobs;
}

/// A token is quantised once, before it travels; but with static scales, once for each pick.
void Forward::quantize_x(ForwardJobs& jobs, const Memory& memory) const {
  MatmulJob& gate_up = jobs.gate_up;
  const bool is_static = request_.quantizes_picks();
  const bool travels = ranks_ != nullptr && !is_static;
  const bool rounded = request_.gate_up.takes_rounded_rows();
  if (rounded && !travels) gate_up.input = memory.rounded_x.matrix;
  if (!rounded) read_quantized(gate_up, travels ? ranks_->quantized_rows() : memory.quantized_x);
  if (request_.quantized_x) {
    const StoredStack given = stack_of(*request_.quantized_x);
    if (rounded) {
      jobs.widen_x = {.from = given, .to = given};
      jobs.widen_x->to.first = {.elements = memory.rounded_x.matrix};
    } else if (!travels) {
      gate_up.input = given.first.elements;
      gate_up.input_encoding = given.first.encoding;
    }
    return;
  }
  QuantizeJob& job =
      (is_static ? jobs.quantize_picks : jobs.quantize_x)
          .emplace(quantize_job(is_static ? rows_of(request_.x) : gathered(request_.x, 1),
                                memory.quantized_x, request_.x.size(0), request_.precision.scales));
  job.rounded = memory.rounded_x.matrix.data;
  job.follows_sort = !is_static && ranks_ == nullptr;
  if (is_static) {
    quantize_by_group(job, request_.gate_up, memory.rows);
    job.slots_per_input = std::exchange(gate_up.slots_per_input, 0);
    job.from.rows = std::exchange(gate_up.input_rows, gate_up.max_rows);
  }
}

/// Hands the whole layer to a kernel that takes both projections, if that is the choice.
bool Forward::take_layer_kernel(ForwardJobs& jobs, const SortJob& sort) const {
  if (sort.slots == 0 || request_.quantized_x) return false;
  const Precision& precision = request_.precision;
  jobs.gate_up.picks = {.ids = sort.ids,
                        .top_k = sort.top_k,
                        .quantizes = precision.x != Format::kNone,
                        .static_scales = request_.gate_up.weights.input_scales.has_value()};
  jobs.down.picks = {.ids = sort.ids,
                     .top_k = sort.top_k,
                     .quantizes = precision.activation != Format::kNone,
                     .static_scales = request_.down.weights.input_scales.has_value(),
                     .combines = true,
                     .weights = as_matrix(request_.weights)};
  if (const auto kernel = choose_layer_kernel(jobs.gate_up, jobs.down, check_.backend().info(),
                                              request_.kernel, check_)) {
    jobs.plan.gate_up = jobs.plan.down = *kernel;
    return true;
  }
  jobs.gate_up.picks = jobs.down.picks = {};
  return false;
}

/// gate_up's kernel decides who quantises the activation, and so comes first.
void Forward::choose_kernels(ForwardJobs& jobs, const Memory& memory) const {
  const DeviceInfo& device = check_.backend().info();
  jobs.plan.gate_up = choose_kernel(jobs.gate_up, device, request_.kernel, check_);
  if (request_.precision.activation != Format::kNone) {
    const QuantizedRows rows = jobs.gate_up.pre_activation != nullptr
                                   ? kept_activation(request_, sizes_)
                                   : memory.quantized_activation;
    const Projection& down = request_.down;
    if (!down.takes_rounded_rows()) read_quantized(jobs.down, rows);
    if (!down.takes_rounded_rows() && !down.weights.input_scales &&
        fusions(jobs.gate_up, jobs.plan.gate_up).quantizes_output) {
      jobs.gate_up.quantized = rows;
    } else {
      jobs.quantize_activation =
          quantize_job(memory.activation, rows, memory.rows.max_rows, request_.precision.scales);
      quantize_by_group(*jobs.quantize_activation, down, memory.rows);
      if (down.takes_rounded_rows()) jobs.quantize_activation->rounded = jobs.down.input.data;
    }
  }
  jobs.plan.down = choose_kernel(jobs.down, device, request_.kernel, check_);
}

void Forward::check_out(const TensorView& out) const {
  check_rows_like_x(check_, "out", out, request_.x);
  if (ranks_ != nullptr) ranks_->check_outside("out", out);
}

std::size_t Forward::workspace_bytes() const { return carve({}).bytes; }

ExpertsPlan Forward::plan() const { return describe(carve({})).plan; }

void Forward::run(const TensorView& out, Workspace workspace, Stream stream) const {
  check_out(out);
  const Memory memory = carve(workspace);
  ForwardJobs jobs = describe(memory);
  check_workspace(check_, workspace, memory.bytes, request_, out);
  if (ranks_ != nullptr) return ranks_->run(jobs, out, stream);
  if (out.size(0) > 0) run_on_one_device(jobs, memory, out, stream);
}

void Forward::run_on_one_device(ForwardJobs& jobs, const Memory& memory, const TensorView& out,
                                Stream stream) const {
  const Backend& backend = check_.backend();
  const SortJob& sort = memory.rows.sort;
  const Matrix weights = as_matrix(request_.weights);
  // An fp16 sum that overflows is computed again from x, so it cannot go over x at once. It waits
  // where the down projection's rows lie.
  const bool sums_wait =
      out.dtype() == DType::kFloat16 && out.data() == request_.x.data() && sort.slots > 0;
  const bool down_combines = jobs.down.picks.combines;
  Matrix sums = as_matrix(out);
  if (sums_wait) sums = down_combines ? memory.outputs.matrix : Matrix{.dtype = DType::kFloat16};
  if (down_combines) jobs.down.picks.out = sums;

  if (sort.slots > 0) {
    if (jobs.gate_up.picks.top_k == 0) backend.run(sort, stream);
    jobs.prepare_x(backend, stream);
    jobs.multiply(backend, stream);
  }
  if (!down_combines) {
    CombineJob combine = combine_job(jobs.down, sort.top_k, out.size(0), sums, weights);
    combine.follows_matmul = sort.slots > 0;
    backend.run(combine, stream);
  }
  if (auto again = recompute_job(sort, jobs.down, sums, weights)) {
    again->first = jobs.gate_up;
    if (jobs.gate_up.slots_per_input == 0 || request_.gate_up.takes_rounded_rows()) {
      // Its quantised rows go by pick, or may have overflowed themselves.
      const StoredStack x = stack_of(request_.quantized_x.value_or(request_.x));
      again->first.input = x.first.elements;
      again->first.input_encoding = x.first.encoding;
    }
    if (sums_wait) again->out = as_matrix(out);
    backend.run(*again, stream);
  }
}

}  // namespace evenmoe::detail::layer
