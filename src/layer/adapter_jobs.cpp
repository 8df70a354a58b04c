#include "layer/adapter_jobs.hpp"

#include "ops/choose_kernel.hpp"

namespace evenmoe::detail::layer {
namespace {

bool adds_update(const AdapterJobs& jobs, const MatmulJob& matmul, Kernel kernel) {
  return family_of(kernel).fusions(jobs.joined(matmul)).adds_update;
}

}  // namespace

void ThinProduct::run(const Backend& backend, Stream stream) const {
  if (job.max_rows > 0) backend.matmul(job, kernel, stream);
}

MatmulJob AdapterJobs::joined(MatmulJob matmul) const {
  if (!from_rank || update) return matmul;
  const MatmulJob& job = from_rank->job;
  matmul.update = {.rows = job.input.data,
                   .rank = job.depth,
                   .data = job.weights.data,
                   .expert_stride = job.weights.expert_stride,
                   .channel_stride = job.weights.channel_stride,
                   .rank_stride = job.weights.depth_stride,
                   .pool = job.pool.data,
                   .pool_expert_stride = job.pool.expert_stride};
  return matmul;
}

void multiply(const Backend& backend, const MatmulJob& matmul, Kernel kernel,
              const std::optional<AdapterJobs>& adapter, Stream stream) {
  if (!adapter) return backend.matmul(matmul, kernel, stream);
  backend.matmul(adapter->joined(matmul), kernel, stream);
  if (!adapter->from_rank || !adapter->update) return;
  adapter->from_rank->run(backend, stream);
  backend.run(*adapter->update, stream);
}

AdapterJobs AdapterSteps::forward(const Projection& projection, const RowSource& input,
                                  const AdapterMemory& memory, MatmulJob& matmul,
                                  bool quantizes) const {
  const Projection a = projection.factor_a();
  const Projection b = projection.factor_b();
  MatmulJob from_rank = forward_matmul(rows_, memory.at_rank, b, memory.update);
  from_rank.terms = matmul.terms;
  AdapterJobs jobs{.to_rank = to_rank(forward_matmul(rows_, input, a, memory.at_rank), a),
                   .from_rank = product(from_rank, b)};
  const Kernel kernel = choose_kernel(matmul, check_.backend().info(), kernel_, check_);
  // The scales of interleaved rows multiply the whole sum.
  const bool interleaves = quantizes && family_of(kernel).fusions(matmul).interleaved_input;
  if (!interleaves && adds_update(jobs, matmul, kernel)) return jobs;
  UpdateJob& update = jobs.update.emplace(update_of(matmul, memory.update));
  if (!memory.base) return jobs;
  update.base = matmul.output = memory.base->matrix.data;
  matmul.width = matmul.channels();
  matmul.activation = kNoActivation;
  matmul.pre_activation = nullptr;
  return jobs;
}

AdapterJobs AdapterSteps::backward(const Projection& projection, const RowSource& gradient,
                                   const AdapterMemory& memory, const MatmulJob* matmul,
                                   Kernel kernel) const {
  const Projection a = projection.factor_a();
  const Projection b = projection.factor_b();
  AdapterJobs jobs{.to_rank = to_rank(backward_matmul(rows_, gradient, b, memory.at_rank), b)};
  if (matmul == nullptr) return jobs;
  jobs.from_rank = product(backward_matmul(rows_, memory.at_rank, a, memory.update), a);
  if (!adds_update(jobs, *matmul, kernel)) jobs.update = update_of(*matmul, memory.update);
  return jobs;
}

ThinProduct AdapterSteps::to_rank(MatmulJob job, const Projection& factor) const {
  job.of_adapter = true;
  return product(job, factor);
}

/// A kernel that the caller forces is for the weights, and may not take so small a width.
ThinProduct AdapterSteps::product(MatmulJob job, const Projection& factor) const {
  job.bitwise_invariance = bitwise_invariance_;
  return {.job = job,
          .kernel = choose_kernel(job, check_.backend().info(), Kernel::kAuto, check_),
          .names = factor.names};
}

UpdateJob AdapterSteps::update_of(const MatmulJob& matmul, const RowSource& update) const {
  return {.layout = rows_.layout,
          .max_rows = rows_.max_rows,
          .base = matmul.output,
          .update = update.matrix.data,
          .activation = matmul.activation,
          .pre_activation = matmul.pre_activation,
          .output = matmul.output,
          .dtype = matmul.output_dtype,
          .width = matmul.width};
}

}  // namespace evenmoe::detail::layer
