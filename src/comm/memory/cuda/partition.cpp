// Equal shares of one GPU's SMs, as green contexts.
#include "comm/memory/cuda/partition.hpp"

#include <map>
#include <mutex>

#include "comm/bootstrap/bootstrap.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/team.hpp"

namespace evenmoe {
namespace detail {
namespace {

constexpr unsigned kFinestShare = 2;  // The SMs of one TPC, and our largest cluster.

std::vector<CUdevResource> split(const Gpu& gpu, unsigned parts) {
  const Driver& driver = gpu.driver();
  CUdevResource whole{};
  driver.check(driver.get_resource(gpu.device(), &whole, CU_DEV_RESOURCE_TYPE_SM),
               "cuDeviceGetDevResource");
  const unsigned max_share = whole.sm.smCount / parts;
  if (max_share < kFinestShare) {
    throw Error(ErrorCode::kInvalidArgument,
                concat("expected parts to be from 1 to ", whole.sm.smCount / kFinestShare, ", got ",
                       parts));
  }
  int major = 0;
  driver.check(
      driver.get_attribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu.device()),
      "cuDeviceGetAttribute");
  // What the default split rounds a group's SMs up to. Only CUDA 13's driver can be asked.
  const unsigned alignment = major >= 9 ? 8 : kFinestShare;
  const unsigned first_try =
      max_share - (max_share % (max_share >= alignment ? alignment : kFinestShare));

  // The default split keeps large clusters possible. That strands SMs where the GPCs
  // are uneven, and may then give too few groups.
  constexpr unsigned kAnywhere = CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING;
  std::vector<CUdevResource> groups(parts);
  CUresult status = CUDA_SUCCESS;
  for (unsigned share = first_try; share > 0; share -= kFinestShare) {
    for (const unsigned flags : {0U, kAnywhere}) {
      unsigned count = parts;
      CUdevResource rest{};
      status = driver.split_resource(groups.data(), &count, &whole, &rest, flags, share);
      if (status == CUDA_SUCCESS && count == parts) return groups;
    }
  }
  driver.check(status, "cuDevSmResourceSplitByCount");
  throw Error(ErrorCode::kUnavailable,
              concat("the driver cannot split ", whole.sm.smCount, " SMs into ", parts, " parts"));
}

}  // namespace

std::vector<Stream> create_partitions(const Gpu& gpu, int parts) {
  const Driver& driver = gpu.driver();
  const ContextScope scope(gpu);
  CUstream stream = nullptr;
  if (parts == 1) {
    driver.check(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
    return {{.handle = stream}};
  }

  std::vector<CUgreenCtx> contexts;
  std::vector<Stream> streams;
  try {
    for (CUdevResource& group : split(gpu, parts)) {
      CUdevResourceDesc description = nullptr;
      driver.check(driver.describe_resources(&description, &group, 1), "cuDevResourceGenerateDesc");
      CUgreenCtx context = nullptr;
      driver.check(driver.create_green_context(&context, description, gpu.device(),
                                               CU_GREEN_CTX_DEFAULT_STREAM),
                   "cuGreenCtxCreate");
      contexts.push_back(context);
      driver.check(driver.create_green_stream(&stream, context, CU_STREAM_NON_BLOCKING, 0),
                   "cuGreenCtxStreamCreate");
      streams.push_back({.handle = stream});
    }
  } catch (const Error&) {
    for (const Stream made : streams) driver.destroy_stream(static_cast<CUstream>(made.handle));
    for (CUgreenCtx context : contexts) driver.destroy_green_context(context);
    throw;
  }
  return streams;
}

}  // namespace detail

std::vector<Stream> comm::partition_gpu(Device device, int parts) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, std::vector<Stream>> known;
  return detail::in_operation("partition_gpu", [&] {
    if (device.type != DeviceType::kCuda) {
      throw Error(ErrorCode::kInvalidArgument,
                  detail::concat("expected device to be a GPU, got ", to_string(device)));
    }
    if (parts < 1) {
      throw Error(ErrorCode::kInvalidArgument,
                  detail::concat("expected parts to be positive, got ", parts));
    }
    const std::scoped_lock lock(mutex);
    std::vector<Stream>& streams = known[{device.index, parts}];
    if (streams.empty()) streams = detail::create_partitions(detail::Gpu::at(device.index), parts);
    return streams;
  });
}

}  // namespace evenmoe
