#include "evenmoe/swiglu.hpp"

#include <cmath>

#include "core/jobs/rows.hpp"
#include "core/message.hpp"
#include "ops/check.hpp"
#include "ops/scalars.hpp"

namespace evenmoe {
namespace {

using detail::Checker;
using detail::concat;

/// The job, less what it writes. `out_name` is what tensors.out is to the caller.
detail::SwigluJob checked_job(const Checker& check, const SwigluTensors& tensors,
                              std::string_view out_name, const SwigluOptions& options) {
  const TensorView& a = tensors.a;
  if (!detail::is_any_float(a.dtype())) {
    check.fail("a", "be float32, float16, bfloat16 or fp8", to_string(a.dtype()),
               ErrorCode::kWrongType);
  }
  check.tensor("a", a, a.dtype(), {{"M"}, {"2N"}});
  check.range("the number of rows in a", a.size(0), 0, std::int64_t{1} << 36);
  check.range("the width of a", a.size(1), 0, 2 * detail::kMaxWidth);
  if (a.size(1) % 2 != 0) check.fail("the width of a", "be even", concat(a.size(1)));
  check.contiguous_rows("a", a);
  const int width = static_cast<int>(a.size(1) / 2);
  check.tensor(out_name, tensors.out, a.dtype(), {{"M", a.size(0)}, {"N", width}});
  check.contiguous(out_name, tensors.out);
  check.finite("alpha", options.alpha);
  if (std::isnan(options.limit) || options.limit < 0) {
    check.fail("limit", "be at least 0", concat(options.limit));
  }
  return {.input = detail::as_matrix(a),
          .rows = a.size(0),
          .width = width,
          .row_limit = detail::checked_count(check, "the routing's row count", tensors.rows),
          .activation = {
              .interleaved = true, .alpha = options.alpha, .limit = options.limit, .up_offset = 1}};
}

}  // namespace

void swiglu(const SwigluTensors& tensors, const SwigluOptions& options, const SwigluScales& scales,
            Stream stream) {
  const Checker check("swiglu", "a", tensors.a.device());
  detail::SwigluJob job = checked_job(check, tensors, "out", options);
  check.distinct("out", tensors.out, "a", tensors.a);
  job.out = tensors.out.data();
  job.input_scale = detail::checked_scale(check, "input_scale", scales.input);
  job.encoder = {
      .expected_scale = detail::checked_scale(check, "expected_scale", scales.expected),
      .actual_scale = detail::checked_scale(check, "actual_scale", scales.actual),
      .checksum = static_cast<std::uint32_t*>(
          detail::checked_scalar(check, "checksum", scales.checksum, DType::kFloat32, DType::kInt32)
              .data),
      .saturate = scales.saturate_inf};
  if (float* const actual = job.encoder.actual_scale;
      actual != nullptr && (actual == job.input_scale || actual == job.encoder.expected_scale)) {
    check.fail("actual_scale", "be memory of its own", "a scale that is also read");
  }
  const detail::Backend& backend = check.backend();
  if (tensors.a.numel() > 0) backend.run(job, stream);
}

void swiglu_backward(const TensorView& a, const std::optional<TensorView>& rows,
                     const SwigluGradients& gradients, const SwigluOptions& options,
                     Stream stream) {
  const SwigluTensors tensors{.a = a, .out = gradients.out, .rows = rows};
  const TensorView& grad_a = gradients.a;
  const Checker check("swiglu_backward", "a", a.device());
  check.tensor("a", a, detail::Elements::kFloat, {{"M"}, {"2N"}});
  detail::SwigluJob job = checked_job(check, tensors, "the gradient of out", options);
  check.tensor("the gradient of a", grad_a, a.dtype(), {{"M", a.size(0)}, {"2N", a.size(1)}});
  check.contiguous("the gradient of a", grad_a);
  check.distinct("the gradient of a", grad_a, "a", a);
  check.distinct("the gradient of a", grad_a, "the gradient of out", tensors.out);
  job.grad_out = tensors.out.data();
  job.out = grad_a.data();
  const detail::Backend& backend = check.backend();
  if (a.numel() > 0) backend.run(job, stream);
}

}  // namespace evenmoe
