// The layer on the latency path; see ep/latency/exchange.hpp.
#include "core/message.hpp"
#include "ep/latency/exchange.hpp"
#include "layer/ranks.hpp"

namespace evenmoe::detail::layer {

std::string_view Ranks::obstacle_to_latency_path() const {
  if (call_.operation() != Call::Operation::kExperts || request_->pre_activation)
    return "a gradient (call under torch.no_grad())";
  if (!pooled_) return "an [E + B] range";
  if (request_->bitwise_invariance) return "bitwise_invariance";
  return request_->quantized_x ? "a quantised x" : "";
}

void Ranks::choose_path() {
  const LatencyExchange* path = state_.transport->latency_path();
  if (path == nullptr) return;
  if (const std::string_view obstacle = obstacle_to_latency_path(); !obstacle.empty()) {
    if (state_.options.transport != ep::Transport::kFixed) return;
    check_.fail("the transport", concat("be one that makes plans, for ", obstacle), "fixed");
  }
  call_.with(Call::Option::kLatencyPath, true);
  const Inbox& inbox = path->inbox;
  const std::int64_t places = std::int64_t{state_.geometry.ranks} * inbox.tokens;
  const auto view = [&](void* data, DType dtype, std::int64_t width) {
    return TensorView(data, dtype, {places, width}, state_.options.device);
  };
  Request& received = received_.emplace(*request_);
  received.x = view(inbox.rows.data, inbox.dtype, state_.options.hidden);
  received.ids = view(inbox.own_ids, DType::kInt32, state_.geometry.top_k);
  received.weights = view(inbox.weights, DType::kFloat32, state_.geometry.top_k);
}

void Ranks::run(const MatmulJob& down, const std::function<void()>& multiply, const TensorView& out,
                Stream stream) {
  const std::int64_t bytes = size_of(out.dtype());
  const LatencyRequest request{
      .tokens = static_cast<int>(out.size(0)),
      .x = x_,
      .ids = as_matrix(request_->ids),
      .weights = as_matrix(request_->weights),
      .out = {.data = out.data<std::byte>(), .stride = out.stride(0) * bytes},
      .results = {.data = static_cast<std::byte*>(down.output), .stride = down.width * bytes},
      .slot_row = down.layout.slot_row,
      .apply_weights = down.terms.gammas.data == nullptr};
  const LatencyExchange& path = *state_.transport->latency_path();
  state_.queue(call_, stream, [&] {
    path.send(request, stream);
    multiply();
    path.combine(request, stream);
  });
}

}  // namespace evenmoe::detail::layer
