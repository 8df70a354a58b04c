// The driver functions that teams and symmetric memory call, in a table that tests can replace.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>

namespace evenmoe::detail {

/// The types are those of the versions that CUDA 12.8 looks up, whatever a later header's names
/// mean.
struct Driver {
  PFN_cuGetErrorName_v6000 error_name = nullptr;
  PFN_cuGetErrorString_v6000 error_text = nullptr;

  PFN_cuDeviceGetCount_v2000 count_devices = nullptr;
  PFN_cuDeviceGet_v2000 get_device = nullptr;
  PFN_cuDeviceGetAttribute_v2000 get_attribute = nullptr;
  PFN_cuDeviceGetUuid_v11040 get_uuid = nullptr;
  PFN_cuDeviceGetP2PAttribute_v8000 get_peer_attribute = nullptr;

  PFN_cuDevicePrimaryCtxRetain_v7000 retain_context = nullptr;
  PFN_cuCtxPushCurrent_v4000 push_context = nullptr;
  PFN_cuCtxPopCurrent_v4000 pop_context = nullptr;
  PFN_cuCtxSynchronize_v2000 synchronize_context = nullptr;

  PFN_cuStreamCreate_v2000 create_stream = nullptr;
  PFN_cuStreamSynchronize_v2000 synchronize_stream = nullptr;
  PFN_cuStreamDestroy_v4000 destroy_stream = nullptr;
  PFN_cuMemsetD8Async_v3020 fill = nullptr;

  PFN_cuMemGetAllocationGranularity_v10020 get_granularity = nullptr;
  PFN_cuMemCreate_v10020 create = nullptr;
  PFN_cuMemRelease_v10020 release = nullptr;
  PFN_cuMemExportToShareableHandle_v10020 export_handle = nullptr;
  PFN_cuMemImportFromShareableHandle_v10020 import_handle = nullptr;
  PFN_cuMemAddressReserve_v10020 reserve_addresses = nullptr;
  PFN_cuMemAddressFree_v10020 free_addresses = nullptr;
  PFN_cuMemMap_v10020 map = nullptr;
  PFN_cuMemUnmap_v10020 unmap = nullptr;
  PFN_cuMemSetAccess_v10020 set_access = nullptr;

  PFN_cuMulticastGetGranularity_v12010 get_multicast_granularity = nullptr;
  PFN_cuMulticastCreate_v12010 create_multicast = nullptr;
  PFN_cuMulticastAddDevice_v12010 add_device = nullptr;
  PFN_cuMulticastBindMem_v12010 bind = nullptr;
  PFN_cuMulticastUnbind_v12010 unbind = nullptr;

  PFN_cuDeviceGetDevResource_v12040 get_resource = nullptr;
  PFN_cuDevSmResourceSplitByCount_v12040 split_resource = nullptr;
  PFN_cuDevResourceGenerateDesc_v12040 describe_resources = nullptr;
  PFN_cuGreenCtxCreate_v12040 create_green_context = nullptr;
  PFN_cuGreenCtxDestroy_v12040 destroy_green_context = nullptr;
  PFN_cuGreenCtxStreamCreate_v12050 create_green_stream = nullptr;

  /// Throws kDevice, naming `call`, unless the status is success.
  void check(CUresult status, std::string_view call) const;
};

/// Throws kUnavailable where there is no GPU.
const Driver& real_driver();

}  // namespace evenmoe::detail
