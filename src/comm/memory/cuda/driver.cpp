#include "comm/memory/cuda/driver.hpp"

#include "core/message.hpp"
#include "cuda/common/runtime.hpp"
#include "evenmoe/error.hpp"
#include "evenmoe/kernel.hpp"

namespace evenmoe::detail {
namespace {

template <class Function>
void look_up(Function& function, const char* name) {
  function = reinterpret_cast<Function>(gpu::driver_function(name));
}

Driver load() {
  // Counting also initialises the driver.
  if (cuda_device_count() == 0) throw Error(ErrorCode::kUnavailable, "there is no usable GPU");
  Driver driver;
  look_up(driver.error_name, "cuGetErrorName");
  look_up(driver.error_text, "cuGetErrorString");
  look_up(driver.count_devices, "cuDeviceGetCount");
  look_up(driver.get_device, "cuDeviceGet");
  look_up(driver.get_attribute, "cuDeviceGetAttribute");
  look_up(driver.get_uuid, "cuDeviceGetUuid");
  look_up(driver.get_peer_attribute, "cuDeviceGetP2PAttribute");
  look_up(driver.retain_context, "cuDevicePrimaryCtxRetain");
  look_up(driver.push_context, "cuCtxPushCurrent");
  look_up(driver.pop_context, "cuCtxPopCurrent");
  look_up(driver.synchronize_context, "cuCtxSynchronize");
  look_up(driver.create_stream, "cuStreamCreate");
  look_up(driver.synchronize_stream, "cuStreamSynchronize");
  look_up(driver.destroy_stream, "cuStreamDestroy");
  look_up(driver.fill, "cuMemsetD8Async");
  look_up(driver.get_granularity, "cuMemGetAllocationGranularity");
  look_up(driver.create, "cuMemCreate");
  look_up(driver.release, "cuMemRelease");
  look_up(driver.export_handle, "cuMemExportToShareableHandle");
  look_up(driver.import_handle, "cuMemImportFromShareableHandle");
  look_up(driver.reserve_addresses, "cuMemAddressReserve");
  look_up(driver.free_addresses, "cuMemAddressFree");
  look_up(driver.map, "cuMemMap");
  look_up(driver.unmap, "cuMemUnmap");
  look_up(driver.set_access, "cuMemSetAccess");
  look_up(driver.get_multicast_granularity, "cuMulticastGetGranularity");
  look_up(driver.create_multicast, "cuMulticastCreate");
  look_up(driver.add_device, "cuMulticastAddDevice");
  look_up(driver.bind, "cuMulticastBindMem");
  look_up(driver.unbind, "cuMulticastUnbind");
  look_up(driver.get_resource, "cuDeviceGetDevResource");
  look_up(driver.split_resource, "cuDevSmResourceSplitByCount");
  look_up(driver.describe_resources, "cuDevResourceGenerateDesc");
  look_up(driver.create_green_context, "cuGreenCtxCreate");
  look_up(driver.destroy_green_context, "cuGreenCtxDestroy");
  look_up(driver.create_green_stream, "cuGreenCtxStreamCreate");
  return driver;
}

}  // namespace

void Driver::check(CUresult status, std::string_view call) const {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* text = nullptr;
  if (error_name(status, &name) != CUDA_SUCCESS || error_text(status, &text) != CUDA_SUCCESS) {
    throw Error(ErrorCode::kDevice, concat(call, " failed with status ", static_cast<int>(status)));
  }
  throw Error(ErrorCode::kDevice, concat(call, " failed: ", text, " (", name, ")"));
}

const Driver& real_driver() {
  static const Driver driver = load();
  return driver;
}

}  // namespace evenmoe::detail
