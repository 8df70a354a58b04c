#include "cpu/kernels.hpp"

#include <array>

#include "core/recompute.hpp"
#include "cpu/elements.hpp"
#include "cpu/routines.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail::cpu {
namespace {

constexpr std::int64_t kElementsPerThread = 1 << 16;

struct OneThread {
  static int rank() { return 0; }
  static int size() { return 1; }
  static bool all(bool flag) { return flag; }

  static float activate(Activation activation, float gate, float up) {
    std::array<float, std::size_t{2} * kPanelChannels> accumulators{};
    const decltype(accumulators) bias{};
    accumulators[0] = gate;
    accumulators[kPanelChannels] = up;
    activation.interleaved = false;
    float value = 0;
    generic_routines(DType::kFloat32)
        .finish({.accumulators = accumulators.data(),
                 .bias = bias.data(),
                 .output = &value,
                 .rows = 1,
                 .width = 1,
                 .up_column = kPanelChannels,
                 .activation = activation});
    return value;
  }
};

}  // namespace

void run(const RecomputeJob& job, Stream stream) {
  const int threads = team_size(stream, job.tokens * job.last.width, kElementsPerThread);
  run_team(threads, [&](int thread, int team) {
    const OneThread alone;
    Recomputation<OneThread>::Scratch scratch{};
    for (std::int64_t token = thread; token < job.tokens; token += team) {
      Recomputation(job, token, alone, scratch).run([](float value) {
        return static_cast<std::uint16_t>(from_float<Float16>(value));
      });
    }
  });
}

}  // namespace evenmoe::detail::cpu
