#include "layer/passes.hpp"

#include "layer/ranks.hpp"

namespace evenmoe::detail::layer {

Pass::Pass(std::string_view operation, const Request& request, Ranks* ranks)
    : request_(request),
      ranks_(ranks),
      check_(ranks != nullptr ? ranks->checker() : Checker(operation, "x", request.x.device())),
      sizes_(check_request(check_, request)) {
  const Axis rows = ranks != nullptr ? ranks->accept(request)
                                     : check_picks(check_, request.ids, sizes_.experts, "gate_up");
  check_pre_activation(check_, request, sizes_, rows);
}

Rows Pass::take_rows(Arena& arena) const {
  if (ranks_ != nullptr) return ranks_->take_rows(arena);
  return layer::take_rows(arena, check_.backend(), request_.ids, sizes_.experts);
}

RowSource Pass::rows_of(const TensorView& tokens) const {
  if (ranks_ != nullptr) return ranks_->delivered_rows();
  return gathered(tokens, static_cast<int>(request_.ids.size(1)));
}

RowSource Pass::take_results(Arena& arena, const Rows& rows) const {
  if (ranks_ != nullptr) return ranks_->rows();
  return take_matrix(arena, rows.max_rows, sizes_.hidden, request_.x.dtype());
}

}  // namespace evenmoe::detail::layer
