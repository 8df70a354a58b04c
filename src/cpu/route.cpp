// The router. A token's experts stream past a heap of the K best so far, which lives in the
// token's own outputs: O(E log K) time at worst, and no memory that grows with E or K.
#include "cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>

#include "core/ranking.hpp"
#include "cpu/elements.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kLogitsPerThread = 2048;

/// A rank key above the complement of an index: the greater wins, and ties go to the lower index.
using Candidate = std::uint64_t;

Candidate candidate(std::uint32_t key, int index) {
  return Candidate{key} << 32 | ~static_cast<std::uint32_t>(index);
}

int index_of(Candidate entry) { return static_cast<int>(~static_cast<std::uint32_t>(entry)); }

/// The best candidates offered, as a binary heap with the worst on top. The halves of an entry lie
/// in a token's ids and, until the weights replace them, in its weights.
class Picks {
 public:
  Picks(float* weights, std::int32_t* ids, int size) : keys_(weights), ids_(ids), size_(size) {
    for (int at = 0; at < size; ++at) put(at, 0);
  }

  void offer(Candidate entry) {
    if (entry <= worst_) return;
    replace_top(entry, size_);
    worst_ = get(0);
  }

  /// Leaves the ids best first.
  void sort() {
    for (int last = size_ - 1; last > 0; --last) {
      const Candidate moved = get(last);
      put(last, get(0));
      replace_top(moved, last);
    }
  }

 private:
  [[nodiscard]] Candidate get(int at) const {
    std::uint32_t key = 0;
    std::memcpy(&key, keys_ + at, sizeof key);
    return candidate(key, ids_[at]);
  }

  void put(int at, Candidate entry) {
    const auto key = static_cast<std::uint32_t>(entry >> 32);
    std::memcpy(keys_ + at, &key, sizeof key);
    ids_[at] = index_of(entry);
  }

  void replace_top(Candidate entry, int size) {
    int at = 0;
    for (int child = 1; child < size; child = (2 * at) + 1) {
      if (child + 1 < size && get(child + 1) < get(child)) ++child;
      if (entry < get(child)) break;
      put(at, get(child));
      at = child;
    }
    put(at, entry);
  }

  float* keys_;
  std::int32_t* ids_;
  int size_;
  Candidate worst_ = 0;
};

/// Calls visit(pick, expert) for a token's ids that name an expert.
template <class Visit>
void for_each_pick(const RouteJob& job, const Matrix& ids, std::int64_t token, const Visit& visit) {
  for (int pick = 0; pick < job.top_k; ++pick) {
    const std::int64_t id = ids.integer_at(ids.offset(token, pick));
    if (id >= 0 && id < job.experts) visit(pick, static_cast<int>(id));
  }
}

/// One token's scores, computed on demand.
template <class T>
class Scores {
 public:
  /// With `ids`, a softmax is over the token's ids that name an expert, not over all experts.
  Scores(const RouteJob& job, std::int64_t token, const Matrix& ids = {})
      : job_(&job), logits_(static_cast<const T*>(job.logits.data) + job.logits.offset(token, 0)) {
    if (job.options.scoring != Scoring::kSoftmax) return;
    const auto for_each_term = [&](const auto& visit) {
      if (ids.data != nullptr) {
        for_each_pick(job, ids, token, [&](int /*pick*/, int expert) { visit(logit(expert)); });
      } else {
        for (int expert = 0; expert < job.experts; ++expert) visit(logit(expert));
      }
    };
    for_each_term([&](float term) { peak_ = std::max(peak_, term); });
    // A running fp32 sum of thousands of terms would drift by more than the terms' own rounding.
    double total = 0;
    for_each_term([&](float term) { total += std::exp(term - peak_); });
    total_ = static_cast<float>(total);
  }

  [[nodiscard]] float score(int expert) const {
    if (job_->options.scoring == Scoring::kSqrtSoftplus) return sqrt_softplus(logit(expert));
    return job_->options.scoring == Scoring::kSoftmax ? std::exp(logit(expert) - peak_) / total_
                                                      : 1 / (1 + std::exp(-logit(expert)));
  }

  [[nodiscard]] float weight(int expert) const { return weight_for(score(expert)); }

  /// The key that an expert is chosen by.
  [[nodiscard]] std::uint32_t choice(int expert) const {
    if (job_->bias.data != nullptr) return rank_key(score(expert) + float_at(job_->bias, expert));
    return rank_key(job_->options.groups == 1 ? logit(expert) : score(expert));
  }

  /// The key that a group is chosen by.
  [[nodiscard]] std::uint32_t rating(int first, int size) const {
    std::uint32_t best = 0;
    std::uint32_t second = 0;
    for (int expert = first; expert < first + size; ++expert) {
      const std::uint32_t key = choice(expert);
      second = std::max(second, std::min(best, key));
      best = std::max(best, key);
    }
    if (size == 1 || job_->options.group_score == GroupScore::kMax) return best;
    return rank_key(ranked_score(best) + ranked_score(second));
  }

 private:
  [[nodiscard]] float logit(int expert) const {
    return to_float(logits_[expert * job_->logits.column_stride]);
  }

  const RouteJob* job_;
  const T* logits_;
  float peak_ = -std::numeric_limits<float>::infinity();
  float total_ = 1;
};

template <class T>
void pick_experts(const RouteJob& job, const Scores<T>& scores, Picks picks) {
  const auto offer = [&](int first, int size) {
    for (int expert = first; expert < first + size; ++expert) {
      picks.offer(candidate(scores.choice(expert), expert));
    }
  };
  const RouteOptions& options = job.options;
  if (options.top_groups == options.groups) {
    offer(0, job.experts);
  } else {
    const int size = job.experts / options.groups;
    std::array<Candidate, kMaxRouteGroups> storage{};
    const auto groups = std::span(storage).first(options.groups);
    for (int group = 0; group < options.groups; ++group) {
      groups[group] = candidate(scores.rating(group * size, size), group);
    }
    std::ranges::nth_element(groups, groups.begin() + options.top_groups, std::greater{});
    for (const Candidate kept : groups.first(options.top_groups))
      offer(index_of(kept) * size, size);
  }
  picks.sort();
}

template <class T>
void route_token(const RouteJob& job, std::int64_t token) {
  float* weights = job.weights + (token * job.top_k);
  std::int32_t* ids = job.ids + (token * job.top_k);
  const Scores<T> scores(job, token);
  pick_experts(job, scores, Picks(weights, ids, job.top_k));

  double sum = 0;
  for (int pick = 0; pick < job.top_k; ++pick) {
    weights[pick] = scores.weight(ids[pick]);
    sum += weights[pick];
  }
  const float divisor = job.options.renormalize ? static_cast<float>(sum) + kRenormalizeEpsilon : 1;
  for (int pick = 0; pick < job.top_k; ++pick) {
    weights[pick] = weights[pick] / divisor * job.options.scale;
  }
}

/// Fills a live token's ids: with those given, or with the best by `key_of`, ascending.
template <class Key>
void choose_ids(const SelectJob& job, std::int64_t token, const Key& key_of) {
  const int top_k = job.route.top_k;
  std::int32_t* ids = job.route.ids + (token * top_k);
  if (job.given.data == nullptr) {
    Picks picks(job.route.weights + (token * top_k), ids, top_k);
    for (int expert = 0; expert < job.route.experts; ++expert) {
      picks.offer(candidate(key_of(expert), expert));
    }
    std::sort(ids, ids + top_k);
    return;
  }
  for (const bool back : {false, true}) {
    for (int pick = 0; pick < top_k; ++pick) {
      const int id = job.given_id(token, pick);
      if (job.moves_back(id) == back) *ids++ = id;
    }
  }
}

template <class T>
void select_token(const SelectJob& job, std::int64_t token) {
  const RouteJob& route = job.route;
  const auto weigh = [&](const Scores<T>& scores) {
    for_each_pick(route, job.ids(), token, [&](int pick, int expert) {
      route.weights[(token * route.top_k) + pick] = scores.weight(expert);
    });
  };
  if (job.is_dead(token)) {
    std::fill_n(route.ids + (token * route.top_k), route.top_k, -1);
  } else if (job.softmax_first) {
    const Scores<T> scores(route, token);
    choose_ids(job, token,
               [&](int expert) { return rank_key(to_float(from_float<T>(scores.score(expert)))); });
    weigh(scores);
  } else {
    const T* logits = static_cast<const T*>(route.logits.data) + route.logits.offset(token, 0);
    choose_ids(job, token, [&](int expert) {
      return rank_key(to_float(logits[expert * route.logits.column_stride]));
    });
    weigh(Scores<T>(route, token, job.ids()));
  }
}

float incoming_gradient(const RouteBackwardJob& job, std::int64_t token, int pick) {
  if (job.slot_row == nullptr) return float_at(job.grad_weights, token, pick);
  const int row = job.row_of(token, pick);
  return row < 0 ? 0 : float_at(job.grad_weights, row);
}

bool has_gradient(const RouteBackwardJob& job, std::int64_t token) {
  bool found = job.slot_row == nullptr;
  for (int pick = 0; !found && pick < job.top_k; ++pick) found = job.row_of(token, pick) >= 0;
  return found;
}

/// In double precision, since the terms of a renormalised gradient nearly cancel.
template <class T>
void route_token_backward(const RouteBackwardJob& job, std::int64_t token) {
  if (!has_gradient(job, token)) {
    for (int expert = 0; expert < job.experts; ++expert)
      set_float(job.grad_logits, token, expert, 0);
    return;
  }
  const RouteOptions& options = job.options;
  const RouteJob forward = job.forward();
  const Scores<T> scores(forward, token, job.softmax_over_picks ? job.ids : Matrix{});
  const auto for_each_gradient = [&](const auto& visit) {
    for_each_pick(forward, job.ids, token, [&](int pick, int expert) {
      const float score = scores.weight(expert);
      visit(expert, score, score == 0 ? 0 : incoming_gradient(job, token, pick));
    });
  };
  double sum = kRenormalizeEpsilon;
  double dot = 0;
  for_each_gradient([&](int /*id*/, double score, double gradient) {
    sum += score;
    dot += gradient * score;
  });

  const bool softmax = options.scoring == Scoring::kSoftmax;
  const bool dense = softmax && !options.renormalize;
  const double factor = options.renormalize ? options.scale / sum : options.scale;
  double shift = dense ? dot : 0;
  if (options.renormalize) shift = dot / sum;
  for (int expert = 0; expert < job.experts; ++expert) {
    set_float(job.grad_logits, token, expert,
              dense ? static_cast<float>(-factor * shift * scores.weight(expert)) : 0);
  }
  for_each_gradient([&](int id, double score, double gradient) {
    double slope = score;
    if (options.scoring == Scoring::kSigmoid) slope *= 1 - score;
    if (options.scoring == Scoring::kSqrtSoftplus)
      slope *= sqrt_softplus_growth(static_cast<float>(score));
    set_float(job.grad_logits, token, id, static_cast<float>(factor * (gradient - shift) * slope));
  });
}

}  // namespace

void run(const RouteJob& job, Stream stream) {
  const int threads = team_size(stream, job.tokens * job.experts, kLogitsPerThread);
  with_float_type(job.logits.dtype, [&]<class T>(T) {
    parallel_for(threads, job.tokens, [&](std::int64_t token) { route_token<T>(job, token); });
  });
}

void run(const SelectJob& job, Stream stream) {
  const RouteJob& route = job.route;
  const int threads = team_size(stream, route.tokens * route.experts, kLogitsPerThread);
  with_float_type(route.logits.dtype, [&]<class T>(T) {
    parallel_for(threads, route.tokens, [&](std::int64_t token) { select_token<T>(job, token); });
  });
}

void run(const RouteBackwardJob& job, Stream stream) {
  const int threads = team_size(stream, job.tokens * job.experts, kLogitsPerThread);
  with_float_type(job.logits.dtype, [&]<class T>(T) {
    parallel_for(threads, job.tokens,
                 [&](std::int64_t token) { route_token_backward<T>(job, token); });
  });
}

}  // namespace evenmoe::detail::cpu
