#include "arguments.hpp"

#include <algorithm>
#include <span>
#include <string>

#include "core/message.hpp"

namespace evenmoe::python {
namespace {

using detail::concat;

std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

}  // namespace

TensorView Arguments::view(Name name, const Tensor& tensor, Types types) {
  if (takes_ != Takes::kAll) {
    declined_ = declined_ || !tensor.is_plain() ||
                (takes_ == Takes::kPlainWithoutGradient && tensor.requires_grad());
    if (declined_) return {};
  }
  const auto described = tensor.describe();
  if (!described) {
    declined_ = true;
    if (takes_ != Takes::kAll) return {};
    const bool negated = tensor.attr("is_neg")().is(Py_True);
    fail(name, "hold its values in dense memory",
         negated ? "a view that needs resolve_neg()" : "a tensor without any",
         ErrorCode::kWrongType);
  }
  const auto& [data, device, rank, type, shape, strides, offset] = *described;
  const auto* const known = std::ranges::find_if(kDTypes, [&type = type](const DTypeTraits& each) {
    return each.dlpack_code == type.code && dlpack_type(each.dtype) == type;
  });
  if (known == kDTypes.end() || (type.bits == 8 && !types.bytes_too)) {
    const std::string got = text_of(tensor.attr("dtype"));
    fail(name, types.expected, got.substr(got.find('.') + 1), ErrorCode::kWrongType);
  }
  if (rank > TensorView::kMaxRank) {
    fail(name, concat("have at most ", TensorView::kMaxRank, " axes"), concat(rank));
  }
  const bool cuda = device.device_type == nb::device::cuda::value;
  if (!cuda && device.device_type != nb::device::cpu::value) {
    fail(name, "be on the CPU or a CUDA device", text_of(tensor.attr("device")));
  }
  const auto axes = static_cast<std::size_t>(rank);
  return {static_cast<const std::byte*>(data) + offset, known->dtype, std::span(shape, axes),
          std::span(strides, axes), cuda ? Device::cuda(device.device_id) : Device::cpu()};
}

std::vector<TensorView> Arguments::view(Name name, const std::vector<Tensor>& tensors,
                                        Types types) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    views.push_back(view(concat(name, "[", views.size(), "]"), tensor, types));
  }
  return views;
}

Operand Arguments::operand(Name name, const RawOperand& raw) {
  const auto& [data, scales, extra, format_name, packed] = raw;
  Operand operand(view(name, data, {"be of a float type, or quantised", true}));
  operand.format = format(name, format_name);
  operand.scales = any(name, scales);
  const bool global = traits_of(operand.format).extra == Extra::kGlobalScales;
  (global ? operand.global_scales : operand.zeros) = any(name, extra);
  if (packed) operand.fast = fast(name, operand.format, *packed);
  return operand;
}

Operand::Fast Arguments::fast(Name name, Format format, const RawFast& raw) const {
  const auto [rows, columns, scales, zeros] = raw;
  const std::span dtypes = traits_of(format).scale_dtypes;
  if (scales < 0 || scales >= std::ssize(dtypes))
    fail(name, "have a type of scales", concat(scales));
  return {.shape = {.rows = rows, .columns = columns},
          .contents = {.format = format, .scale_dtype = dtypes[scales], .has_zeros = zeros != 0}};
}

Workspace workspace_of(const Tensor& tensor) {
  return {.data = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(tensor.attr("data_ptr")())),
          .bytes = nb::cast<std::size_t>(tensor.attr("nbytes"))};
}

Workspace Arguments::workspace(const TensorView& beside, std::size_t bytes,
                               const OptionalTensor& given) {
  if (given) return workspace_of(*given);
  scratch_ = allocate(beside.device(), bytes);
  return {.data = scratch_.get(), .bytes = bytes};
}

Format Arguments::format(Name name, Name value) const {
  const auto* found = std::ranges::find(kFormats, value, &FormatTraits::name);
  if (found == kFormats.end()) fail(name, "have a known format", concat("'", value, "'"));
  return found->format;
}

Kernel Arguments::kernel(Name value) const {
  try {
    return kernel_from_string(value);
  } catch (const Error& error) {
    throw Error(error.code(), concat(operation_, ": ", error.what()));
  }
}

Activation Arguments::activation(const RawActivation& raw) const {
  const auto& [kind, gated, interleaved, alpha, limit, up_offset, gate_cap, up_cap] = raw;
  return {.kind = choice<ActivationKind>(
              "activation.kind", kind,
              {"silu", "gelu", "gelu_tanh", "relu2", "identity", "situ", "silu_clamp"}),
          .gated = gated,
          .interleaved = interleaved,
          .alpha = static_cast<float>(alpha),
          .limit = static_cast<float>(limit.value_or(Activation().limit)),
          .up_offset = static_cast<float>(up_offset),
          .gate_cap = static_cast<float>(gate_cap),
          .up_cap = static_cast<float>(up_cap.value_or(Activation().up_cap))};
}

RouteTensors Arguments::route_tensors(const RawRoute& raw) {
  const auto& [logits, bias, weights, ids] = raw;
  return {.logits = floats("logits", logits),
          .bias = floats("bias", bias),
          .weights = floats("weights", weights),
          .ids = integers("ids", ids)};
}

RouteOptions Arguments::route_options(const RawRouteOptions& raw) const {
  const auto& [scoring, renormalize, groups, top_groups, scale, group_score] = raw;
  return {.scoring = choice<Scoring>("scoring", scoring, {"softmax", "sigmoid", "sqrtsoftplus"}),
          .renormalize = renormalize,
          .groups = narrow("groups", groups),
          .top_groups = narrow("top_groups", top_groups),
          .scale = static_cast<float>(scale),
          .group_score = choice<GroupScore>("group_score", group_score, {"top2", "max"})};
}

int Arguments::narrow(Name name, Int value) const {
  if (!std::in_range<int>(value)) fail(name, "fit in 32 bits", concat(value));
  return static_cast<int>(value);
}

std::vector<int> Arguments::narrow(Name name, const std::vector<Int>& values) const {
  std::vector<int> result(values.size());
  std::ranges::transform(values, result.begin(), [&](Int value) { return narrow(name, value); });
  return result;
}

int Arguments::position(Name name, Name value, std::initializer_list<Name> names) const {
  const auto* const found = std::ranges::find(names, value);
  if (found != names.end()) return static_cast<int>(found - names.begin());
  std::string listed;
  for (const Name known : names) listed += concat(listed.empty() ? "" : ", ", known);
  fail(name, "be one of " + listed, concat("'", value, "'"));
}

void Arguments::fail(Name name, Name expected, Name got, ErrorCode code) const {
  throw Error(code, concat(operation_, ": expected ", name, " to ", expected, ", got ", got));
}

}  // namespace evenmoe::python
