// Where a forward pass quantises the inputs of its two products, and in what form those read them.
#include <cstdint>
#include <utility>

#include "layer/passes.hpp"
#include "layer/ranks.hpp"
#include "ops/operand.hpp"

namespace evenmoe::detail::layer {
namespace {

/// Quantised rows in the place of as many 16-bit ones, which is null while planning.
QuantizedRows within(void* place, std::int64_t rows, int width) {
  auto* const elements = static_cast<std::uint8_t*>(place);
  if (elements == nullptr) return {};
  return {.elements = elements, .scales = reinterpret_cast<float*>(elements + (rows * width))};
}

/// Has x quantised after the sort, a row for each pick, where the down projection will write.
void quantize_into_sorted_rows(MatmulJob& gate_up, QuantizeJob& quantize, void* place) {
  read_quantized(gate_up, within(place, gate_up.max_rows, gate_up.depth));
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

/// From rounded rows to their codes.
void interleave(MatmulJob& matmul, QuantizeJob& quantize, const QuantizedRows& place) {
  read_quantized(matmul, place);
  quantize.to.first = matmul.stored_input();
  quantize.rounded = nullptr;
  quantize.interleaves = matmul.input_interleaved = true;
}

}  // namespace

void Forward::take_quantized_rows(Arena& arena, Memory& memory) const {
  const int rows = memory.rows.max_rows;
  if (request_.precision.x != Format::kNone) {
    const std::int64_t tokens = ranks_ != nullptr ? ranks_->max_tokens() : request_.x.size(0);
    const std::int64_t count = request_.quantizes_picks(ranks_ != nullptr) ? rows : tokens;
    if (request_.gate_up.takes_rounded_rows()) {
      memory.rounded_x = take_matrix(arena, count, sizes_.hidden, request_.x.dtype());
    } else if (!request_.quantized_x) {
      memory.quantized_x = take_quantized(arena, count, sizes_.hidden);
    }
  }
  if (request_.precision.activation != Format::kNone)
    memory.quantized_activation = take_quantized(arena, rows, sizes_.inner);
}

void Forward::quantize_x(ForwardJobs& jobs, const Memory& memory) const {
  MatmulJob& gate_up = jobs.gate_up;
  const bool by_pick = request_.quantizes_picks(ranks_ != nullptr);
  const bool travels = ranks_ != nullptr && !by_pick;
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
      (by_pick ? jobs.quantize_picks : jobs.quantize_x)
          .emplace(quantize_job(
              by_pick ? rows_of(request_.x) : gathered(request_.x, 1), memory.quantized_x,
              by_pick ? gate_up.input_rows : request_.x.size(0), request_.precision.scales));
  job.rounded = memory.rounded_x.matrix.data;
  job.whole_rows = request_.gate_up.scales_whole_rows();
  job.follows_sort = !by_pick && ranks_ == nullptr;
  if (!by_pick) return;
  quantize_by_group(job, request_.gate_up, memory.rows);
  job.slots_per_input = std::exchange(gate_up.slots_per_input, 0);
  gate_up.input_rows = gate_up.max_rows;
}

void Forward::quantize_activation(ForwardJobs& jobs, const Memory& memory) const {
  const Projection& down = request_.down;
  const bool rounded = down.takes_rounded_rows();
  QuantizedRows codes = rounded ? QuantizedRows{} : memory.quantized_activation;
  if (request_.pre_activation && request_.precision.keeps_activation())
    codes = kept_activation(request_, sizes_);
  if (!rounded) read_quantized(jobs.down, codes);
  if (!rounded && !down.weights.input_scales && !request_.has_adapters() &&
      fusions(jobs.gate_up, jobs.plan.gate_up).quantizes_output) {
    jobs.gate_up.quantized = codes;
    return;
  }
  QuantizeJob& job = jobs.quantize_activation.emplace(
      quantize_job(memory.activation, codes, memory.rows.max_rows, request_.precision.scales));
  quantize_by_group(job, down, memory.rows);
  job.whole_rows = down.scales_whole_rows();
  if (rounded) job.rounded = memory.activation.matrix.data;
}

/// As the chosen kernels would have them.
void Forward::arrange_quantized_rows(ForwardJobs& jobs, const Memory& memory) const {
  MatmulJob& gate_up = jobs.gate_up;
  if (std::optional<QuantizeJob>& x = jobs.quantize_x ? jobs.quantize_x : jobs.quantize_picks) {
    const Fusions wishes = fusions(gate_up, jobs.plan.gate_up);
    if (wishes.interleaved_input)
      interleave(gate_up, *x, within(x->rounded, x->to.rows, gate_up.depth));
    if ((wishes.interleaved_input || wishes.sorted_input) && jobs.quantize_x && ranks_ == nullptr)
      quantize_into_sorted_rows(gate_up, *x, jobs.down.output);
  }
  if (jobs.quantize_activation && fusions(jobs.down, jobs.plan.down).interleaved_input) {
    if (request_.pre_activation) {  // A backward pass reads the codes in their own order.
      jobs.keep_activation = jobs.quantize_activation;
      jobs.keep_activation->rounded = nullptr;
    }
    interleave(jobs.down, *jobs.quantize_activation, memory.quantized_activation);
  }
}

}  // namespace evenmoe::detail::layer
