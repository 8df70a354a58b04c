// Readies thin matrices for the gradients of an adapter's factors.
#include "cpu/kernels.hpp"

#include "cpu/elements.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {

void run(const LiveRowsJob& job, Stream stream) {
  constexpr std::int64_t kRowsPerThread = 1 << 10;
  const Matrix& weights = job.weights.matrix;
  parallel_for(team_size(stream, job.max_rows, kRowsPerThread), job.max_rows, [&](std::int64_t at) {
    const auto row = static_cast<int>(at);
    if (job.layout.group_of(row) == nullptr) return;
    const bool live = job.live_slots[row] >= 0;
    const float weight =
        read_float(weights.data, weights.dtype, job.weights.offset_of(job.layout, row));
    with_float_type(job.dtype, [&]<class T>(T) {
      for (const auto& [from, to, width, weighs] : job.copies) {
        for (std::int64_t index = at * width; index < (at + 1) * width; ++index) {
          const float value = to_float(static_cast<const T*>(from)[index]) * (weighs ? weight : 1);
          static_cast<T*>(to)[index] = from_float<T>(live ? value : 0);
        }
      }
    });
  });
}

}  // namespace evenmoe::detail::cpu
