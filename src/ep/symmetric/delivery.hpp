// A dispatch that the first product need not wait out.
//
// Every rank's rows are cut into the same few stages, by row number, and the replicas are a last
// one. A token goes to a rank in the first stage that has one of its rows there. Only its primary
// row is written, and the product gathers that for the duplicates. Once a rank has sent a stage it
// passes a barrier, while it sends the next, and then tells its product how many rows have arrived.
// Rows ascend by group, so home experts come first and replicas last.
#pragma once

#include "ep/jobs.hpp"

namespace evenmoe::detail {

/// The same on all ranks.
class Stages {
 public:
  EVENMOE_HOST_DEVICE Stages(int busiest_rows, int min_staged_rows, bool with_replicas)
      : busiest_rows_(busiest_rows),
        of_rows_(busiest_rows >= min_staged_rows ? Progress::kMaxStages - 1 : 1),
        count_(of_rows_ + (of_rows_ > 1 && with_replicas ? 1 : 0)) {}

  [[nodiscard]] EVENMOE_HOST_DEVICE int of_rows() const { return of_rows_; }
  /// The last has the replicas.
  [[nodiscard]] EVENMOE_HOST_DEVICE int count() const { return count_; }

  /// The product idles through the first stage, so that is short. Each further one must arrive
  /// while those before it are multiplied, which lets them grow, as 1, 2, 3 and so on.
  [[nodiscard]] EVENMOE_HOST_DEVICE int end_of(int stage) const {
    if (stage + 1 >= of_rows_) return Overlap::kAllRows;
    return static_cast<int>(std::int64_t{busiest_rows_} * (stage + 1) * (stage + 2) /
                            (std::int64_t{of_rows_} * (of_rows_ + 1)));
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE bool has(int stage, int row) const {
    return row < end_of(stage) && (stage == 0 || row >= end_of(stage - 1));
  }
  /// What Overlap::arrived_rows becomes.
  [[nodiscard]] EVENMOE_HOST_DEVICE int arrived_after(int stage, int first_replica_row) const {
    if (count_ == of_rows_) return end_of(stage);
    if (stage == of_rows_) return Overlap::kAllRows;
    return end_of(stage) < first_replica_row ? end_of(stage) : first_replica_row;
  }

 private:
  int busiest_rows_;
  int of_rows_;
  int count_;
};

/// Sends as a SendJob does, and waits for the peers after each stage.
struct DeliverJob : SendJob {
  Progress* progress = nullptr;
  int index = 0;  ///< Among the call's deliveries.
  int min_staged_rows = 0;
  bool overlapped = false;  ///< A product follows, beside it.

  [[nodiscard]] EVENMOE_HOST_DEVICE Progress::Delivery& counters() const {
    return progress->deliveries[index];
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE Stages stages() const {
    return {progress->busiest_rows, min_staged_rows, replicas.count > 0};
  }
  [[nodiscard]] EVENMOE_HOST_DEVICE int first_replica_row() const {
    return request.plan.cu_seqlens[peers.geometry.listed_groups() - peers.geometry.slots - 1];
  }
};

}  // namespace evenmoe::detail
