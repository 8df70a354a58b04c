#include "ep/executor.hpp"

#include "cpu/kernels.hpp"
#include "ep/cpu/jobs.hpp"

namespace evenmoe::detail {
namespace cpu {
namespace {

/// Every job is over when it returns.
class BlockingExecutor final : public Executor {
 public:
  void run(const ExchangeJob& job, Stream stream) override {
    std::visit([&](const auto& typed) { cpu::run(typed, stream); }, job);
  }
  [[nodiscard]] int sms_to_overlap_on(Stream /*stream*/, bool /*shares_gpu*/) const override {
    return 0;
  }
  [[nodiscard]] bool capturing(Stream /*stream*/) const override { return false; }
  void synchronize(Stream /*stream*/) override {}
  void synchronize_device() override {}
  void record_end(Stream /*stream*/) override {}
  [[nodiscard]] bool idle() const override { return true; }
  [[nodiscard]] Signals* signals() override { return &signals_; }

 private:
  Signals signals_{};
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Executor> make_cpu_executor() { return std::make_unique<cpu::BlockingExecutor>(); }

}  // namespace evenmoe::detail
