#include "layer/adapter_jobs.hpp"

#include "ops/choose_kernel.hpp"

namespace evenmoe::detail::layer {

void ThinProduct::run(const Backend& backend, Stream stream) const {
  if (job.max_rows > 0) backend.matmul(job, kernel, stream);
}

void AdapterJobs::add(const Backend& backend, Stream stream) const {
  if (!from_rank) return;
  from_rank->run(backend, stream);
  backend.run(update, stream);
}

AdapterJobs AdapterSteps::forward(const Projection& projection, const RowSource& input,
                                  const AdapterMemory& memory, MatmulJob& matmul) const {
  const Projection b = projection.factor_b();
  MatmulJob from_rank = forward_matmul(rows_, memory.at_rank, b, memory.update);
  from_rank.terms = matmul.terms;
  AdapterJobs jobs{.to_rank = by_a(projection, input, memory.at_rank),
                   .from_rank = product(from_rank, b),
                   .update = update_of(matmul, memory.update)};
  if (!memory.base) return jobs;
  jobs.update.base = matmul.output = memory.base->matrix.data;
  matmul.width = matmul.channels();
  matmul.activation = kNoActivation;
  matmul.pre_activation = nullptr;
  return jobs;
}

AdapterJobs AdapterSteps::backward(const Projection& projection, const RowSource& gradient,
                                   const AdapterMemory& memory, const MatmulJob* matmul) const {
  const Projection a = projection.factor_a();
  const Projection b = projection.factor_b();
  AdapterJobs jobs{.to_rank = product(backward_matmul(rows_, gradient, b, memory.at_rank), b)};
  if (matmul == nullptr) return jobs;
  jobs.from_rank = product(backward_matmul(rows_, memory.at_rank, a, memory.update), a);
  jobs.update = update_of(*matmul, memory.update);
  return jobs;
}

ThinProduct AdapterSteps::by_a(const Projection& projection, const RowSource& input,
                               const RowSource& output) const {
  const Projection a = projection.factor_a();
  return product(forward_matmul(rows_, input, a, output), a);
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
