#include "cuda/common/compatibility.hpp"

#include <gtest/gtest.h>

#include <string>

namespace evenmoe::detail::gpu {
namespace {

/// The message of the kUnavailable that the call throws; empty if it returns.
template <class Call>
std::string refusal(Call call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kUnavailable);
    return error.what();
  }
  return {};
}

TEST(Compatibility, MachineCodeOfTheMajorVersionComesBeforePtx) {
  const Architectures built{.cubins = {80, 86, 100}, .ptx = {86, 90}};
  EXPECT_EQ(built.code_for(75), 0);
  EXPECT_EQ(built.code_for(80), 80);
  EXPECT_EQ(built.code_for(89), 86);
  EXPECT_EQ(built.code_for(90), 90);
  EXPECT_EQ(built.code_for(103), 100);
  EXPECT_EQ(built.code_for(120), 90);
  EXPECT_EQ((Architectures{.cubins = {80}, .ptx = {80}}.code_for(90)), 80);
}

TEST(Compatibility, AGpuWithoutCodeIsRefusedWithTheCure) {
  const Architectures built{.cubins = {86}, .ptx = {100}};
  EXPECT_EQ(refusal([&] { built.require_code("L4", 89); }), "");
  EXPECT_EQ(refusal([&] { built.require_code("H100", 90); }),
            "H100 is sm_90, and this build of evenmoe has code only for sm_86 compute_100: build "
            "it again with 9.0 in TORCH_CUDA_ARCH_LIST, or 90 in CMAKE_CUDA_ARCHITECTURES");
  EXPECT_EQ(refusal([&] { built.require_code("T4", 75); }),
            "the kernels need sm_80 or later, and T4 is sm_75: use another GPU, or the CPU");
}

TEST(Compatibility, AnOldDriverIsRefusedWithTheCure) {
  const auto verdict = [](int driver, int toolkit) {
    return refusal([=] { require_driver(driver, toolkit); });
  };
  EXPECT_EQ(verdict(12080, 12090), "");
  EXPECT_EQ(verdict(13000, 12080), "");
  EXPECT_EQ(verdict(13000, 13020), "");
  EXPECT_EQ(verdict(0, 13000), "this machine has no NVIDIA driver");
  EXPECT_EQ(verdict(12040, 12080),
            "the GPU's driver is for CUDA 12.4, and this build of evenmoe needs one for CUDA 12.8: "
            "update the driver");
  EXPECT_EQ(verdict(12080, 13020),
            "the GPU's driver is for CUDA 12.8, and this build of evenmoe needs one for CUDA 13.0: "
            "update the driver, or build evenmoe with that CUDA's nvcc");
}

}  // namespace
}  // namespace evenmoe::detail::gpu
