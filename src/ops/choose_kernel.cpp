#include "ops/choose_kernel.hpp"

#include <algorithm>
#include <limits>
#include <ranges>
#include <span>
#include <string>

#include "core/message.hpp"

namespace evenmoe::detail {
namespace {

[[noreturn]] void refuse(Kernel requested, Unmet unmet, const Checker& check) {
  check.fail("kernel", "be applicable to these tensors",
             concat(to_string(requested), ", which needs ", unmet), ErrorCode::kInapplicable);
}

/// kAuto if there is none.
template <class Supports>
Kernel cheapest(std::span<const Kernel> kernels, const MatmulJob& job, const DeviceInfo& device,
                Supports supports) {
  Kernel best = Kernel::kAuto;
  double least = std::numeric_limits<double>::infinity();
  for (const Kernel kernel : kernels) {
    const KernelFamily& family = family_of(kernel);
    if (const double cost = family.cost(job, device); cost < least && supports(family).empty()) {
      best = kernel;
      least = cost;
    }
  }
  return best;
}

bool lists(std::span<const Kernel> kernels, Kernel kernel) {
  return std::ranges::find(kernels, kernel) != kernels.end();
}

/// Without rows nothing runs, so any of the device's kernels will do.
template <class Supports>
Kernel forced(Kernel requested, int rows, const DeviceInfo& device, const Checker& check,
              Supports supports) {
  if (!lists(device.kernels, requested) && !lists(device.layer_kernels, requested)) {
    std::string names;
    for (const Kernel kernel : device.kernels) {
      names += concat(names.empty() ? "" : ", ", to_string(kernel));
    }
    check.fail("kernel", concat("be one that runs on ", to_string(device.device), " (", names, ")"),
               to_string(requested), ErrorCode::kInapplicable);
  }
  const KernelFamily& family = family_of(requested);
  const Unmet unmet =
      family.whole_layer
          ? "a call of experts on one device that wants no gradient and has no adapter"
          : supports(family);
  if (rows > 0 && !unmet.empty()) refuse(requested, unmet, check);
  return requested;
}

/// Families of different designs sum in different orders, so the rows must not decide between them.
void check_rows_change_no_choice(const MatmulJob& job, const DeviceInfo& device,
                                 const Checker& check) {
  const MatmulJob usual = with_usual_rows(job);
  for (const Kernel kernel : device.kernels) {
    const KernelFamily& family = family_of(kernel);
    if (const Unmet unmet = family.supports(job); !unmet.empty() && family.supports(usual).empty())
      check.fail("x", concat("have ", unmet, ", for bitwise_invariance"), "other rows");
  }
}

}  // namespace

Kernel choose_kernel(const MatmulJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  const auto supports = [&](const KernelFamily& family) {
    return job.max_rows == 0 ? Unmet{} : family.supports(job);
  };
  if (job.bitwise_invariance && requested == Kernel::kAuto && job.max_rows > 0)
    check_rows_change_no_choice(job, device, check);
  return requested == Kernel::kAuto ? cheapest(device.kernels, job, device, supports)
                                    : forced(requested, job.max_rows, device, check, supports);
}

Kernel choose_kernel(const DownBackwardJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  MatmulJob matmul = job.matmul;
  matmul.pre_activation = const_cast<void*>(job.pre_activation);  // For its alignment alone.
  return choose_kernel(matmul, device, requested, check);
}

Kernel choose_kernel(const WeightGradientJob& job, const DeviceInfo& device, Kernel requested,
                     const Checker& check) {
  const auto supports = [&](const KernelFamily& family) {
    return job.max_rows == 0 ? Unmet{} : family.supports_gradient(job);
  };
  if (requested != Kernel::kAuto) return forced(requested, job.max_rows, device, check, supports);
  const std::ranges::reverse_view kernels(device.kernels);
  return *std::ranges::find_if(kernels,
                               [&](Kernel kernel) { return supports(family_of(kernel)).empty(); });
}

std::optional<Kernel> choose_layer_kernel(const MatmulJob& gate_up, const MatmulJob& down,
                                          const DeviceInfo& device, Kernel requested,
                                          const Checker& check) {
  if (gate_up.pre_activation != nullptr) return std::nullopt;
  const auto supports = [&](const KernelFamily& family) {
    for (const MatmulJob* job : {&gate_up, &down}) {
      if (const Unmet unmet = family.supports(*job); !unmet.empty()) return unmet;
      if (const Unmet unmet = family.fits(*job, device); !unmet.empty()) return unmet;
    }
    return Unmet{};
  };
  if (lists(device.layer_kernels, requested)) {
    if (const Unmet unmet = supports(family_of(requested)); !unmet.empty())
      refuse(requested, unmet, check);
    return requested;
  }
  // They are one design, so only the last, which knows the device best, is weighed.
  for (const Kernel kernel : std::ranges::reverse_view(device.layer_kernels)) {
    if (requested != Kernel::kAuto && requested != family_of(kernel).part_of) continue;
    const bool pays = cheapest({&kernel, 1}, gate_up, device, supports) == kernel;
    return pays ? std::optional(kernel) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace evenmoe::detail
