// The driver functions that teams and symmetric memory call, in a table that tests can replace.
#pragma once

#include <cuda.h>

#include <string_view>

namespace evenmoe::detail {

struct Driver {
  decltype(&cuGetErrorName) error_name = nullptr;
  decltype(&cuGetErrorString) error_text = nullptr;

  decltype(&cuDeviceGetCount) count_devices = nullptr;
  decltype(&cuDeviceGet) get_device = nullptr;
  decltype(&cuDeviceGetAttribute) get_attribute = nullptr;
  decltype(&cuDeviceGetUuid) get_uuid = nullptr;

  decltype(&cuDevicePrimaryCtxRetain) retain_context = nullptr;
  decltype(&cuCtxPushCurrent) push_context = nullptr;
  decltype(&cuCtxPopCurrent) pop_context = nullptr;
  decltype(&cuCtxSynchronize_v2) synchronize_context = nullptr;  ///< What CUDA 13 looks up.

  decltype(&cuStreamCreate) create_stream = nullptr;
  decltype(&cuStreamSynchronize) synchronize_stream = nullptr;
  decltype(&cuStreamDestroy) destroy_stream = nullptr;
  decltype(&cuMemsetD8Async) fill = nullptr;

  decltype(&cuMemGetAllocationGranularity) get_granularity = nullptr;
  decltype(&cuMemCreate) create = nullptr;
  decltype(&cuMemRelease) release = nullptr;
  decltype(&cuMemExportToShareableHandle) export_handle = nullptr;
  decltype(&cuMemImportFromShareableHandle) import_handle = nullptr;
  decltype(&cuMemAddressReserve) reserve_addresses = nullptr;
  decltype(&cuMemAddressFree) free_addresses = nullptr;
  decltype(&cuMemMap) map = nullptr;
  decltype(&cuMemUnmap) unmap = nullptr;
  decltype(&cuMemSetAccess) set_access = nullptr;

  decltype(&cuMulticastGetGranularity) get_multicast_granularity = nullptr;
  decltype(&cuMulticastCreate) create_multicast = nullptr;
  decltype(&cuMulticastAddDevice) add_device = nullptr;
  decltype(&cuMulticastBindMem) bind = nullptr;
  decltype(&cuMulticastUnbind) unbind = nullptr;

  decltype(&cuDeviceGetDevResource) get_resource = nullptr;
  decltype(&cuDevSmResourceSplitByCount) split_resource = nullptr;
  decltype(&cuDevResourceGenerateDesc) describe_resources = nullptr;
  decltype(&cuGreenCtxCreate) create_green_context = nullptr;
  decltype(&cuGreenCtxDestroy) destroy_green_context = nullptr;
  decltype(&cuGreenCtxStreamCreate) create_green_stream = nullptr;

  /// Throws kDevice, naming `call`, unless the status is success.
  void check(CUresult status, std::string_view call) const;
};

/// Throws kUnavailable where there is no GPU.
const Driver& real_driver();

}  // namespace evenmoe::detail
