#include "core/backend.hpp"

#include <cmath>

#include "cpu/elements.hpp"
#include "cpu/route.hpp"
#include "cpu/sort.hpp"
#include "cpu/threads.hpp"

namespace evenmoe::detail {
namespace {
using namespace cpu;

float activate(const Activation& a, float g) {
  if (g > a.limit) g = a.limit;
  switch (a.kind) {
    case ActivationKind::kSilu: return g / (1 + std::exp(-a.alpha * g));
    case ActivationKind::kGelu: return 0.5F * g * std::erfc(-g * 0.70710678F);
    case ActivationKind::kGeluTanh:
      return g / (1 + std::exp(-1.5957691216F * (g + 0.044715F * g * g * g)));
    case ActivationKind::kRelu2: return g < 0 ? 0 : g * g;
    default: return g;
  }
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] std::size_t matmul_scratch_bytes(DType, int) const override { return 0; }
  void route(const RouteJob& job, Stream stream) const override { cpu::route(job, stream); }
  void sort(const SortJob& job, Stream stream) const override { cpu::sort(job, stream); }
  void batch(const BatchJob& job, Stream) const override { cpu::batch(job); }
  void block_view(const BlockViewJob& job, Stream) const override { cpu::block_view(job); }
  void matmul(const MatmulJob& job, Kernel, Stream stream) const override {
    with_float_type(job.input.dtype, [&]<class T>(T) {
      parallel_for(team_size(stream, job.width, 16), job.width, [&](std::int64_t n) {
        for (int g = 0; g < job.layout.max_groups; ++g) {
          const Group group = job.layout.groups[g];
          for (std::int64_t r = group.first_row; r < group.first_row + group.rows; ++r) {
            const std::int64_t source =
                job.slots_per_input ? job.layout.row_slot[r] / job.slots_per_input : r;
            const auto dot = [&](std::int64_t c) {
              const T* w = static_cast<const T*>(job.weights.data) +
                           group.weight_index * job.weights.expert_stride +
                           c * job.weights.channel_stride;
              float sum = 0;
              for (int k = 0; k < job.depth; ++k)
                sum += to_float(w[k * job.weights.depth_stride]) *
                       to_float(static_cast<const T*>(job.input.data)[job.input.offset(source, k)]);
              return job.bias.data ? sum + float_at(job.bias, group.weight_index, c) : sum;
            };
            const Activation& a = job.activation;
            float v = activate(a, dot(a.interleaved ? 2 * n : n));
            if (a.gated)
              v *= std::clamp(dot(a.interleaved ? 2 * n + 1 : job.width + n), -a.limit, a.limit) +
                   a.up_offset;
            static_cast<T*>(job.output)[r * job.width + n] = from_float<T>(v);
          }
        }
      });
    });
  }
  void combine(const CombineJob& job, Stream) const override {
    with_float_type(job.out.dtype, [&]<class T>(T) {
      for (std::int64_t t = 0; t < job.tokens; ++t) {
        for (int n = 0; n < job.width; ++n) {
          float sum = 0;
          for (int j = 0; j < job.top_k; ++j) {
            const std::int64_t r = job.slot_row[t * job.top_k + j];
            if (r >= 0)
              sum += (job.weights.data ? float_at(job.weights, t, j) : 1) *
                     to_float(static_cast<const T*>(job.rows)[r * job.width + n]);
          }
          static_cast<T*>(job.out.data)[job.out.offset(t, n)] = from_float<T>(sum);
        }
      }
    });
  }

 private:
  DeviceInfo info_{
      .name = "cpu", .processors = omp_get_num_procs(), .kernels = {Kernel::kCpuGeneric}};
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace evenmoe::detail
