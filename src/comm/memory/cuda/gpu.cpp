#include "comm/memory/cuda/gpu.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail {
namespace {

struct Registry {
  std::mutex mutex;
  const Driver* driver = nullptr;
  std::map<int, Gpu> gpus;
};

/// Never destroyed, since memory may be unmapped while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

const Gpu& Gpu::at(int index) {
  Registry& known = registry();
  const std::scoped_lock lock(known.mutex);
  if (known.driver == nullptr) known.driver = &real_driver();
  return known.gpus.try_emplace(index, *known.driver, index).first->second;
}

void Gpu::use_driver(const Driver* driver) {
  Registry& known = registry();
  const std::scoped_lock lock(known.mutex);
  known.driver = driver;
  known.gpus.clear();
}

Gpu::Gpu(const Driver& driver, int index) : driver_(driver) {
  int count = 0;
  driver.check(driver.count_devices(&count), "cuDeviceGetCount");
  if (index < 0 || index >= count) {
    throw Error(ErrorCode::kUnavailable,
                concat("there is no GPU ", index, " among this machine's ", count));
  }
  driver.check(driver.get_device(&device_, index), "cuDeviceGet");
  driver.check(driver.get_uuid(&uuid_, device_), "cuDeviceGetUuid");
  driver.check(driver.retain_context(&context_, device_), "cuDevicePrimaryCtxRetain");
  if (has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
    handle_types_.push_back(kByDescriptor);
  }
  if (probe_fabric()) handle_types_.push_back(kByFabric);
}

bool Gpu::has(CUdevice_attribute attribute) const {
  int value = 0;
  return driver_.get_attribute(&value, attribute, device_) == CUDA_SUCCESS && value != 0;
}

/// The attribute is also set where the user has no IMEX channel, and allocating also works where
/// the IMEX service does not. So only a handle's round trip can tell.
bool Gpu::probe_fabric() const {
  if (!has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) return false;
  const ContextScope scope(*this);
  const CUmemAllocationProp properties = allocation(kByFabric);
  std::size_t granule = 0;
  CUmemGenericAllocationHandle made = 0;
  if (driver_.get_granularity(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED) !=
          CUDA_SUCCESS ||
      driver_.create(&made, granule, &properties, 0) != CUDA_SUCCESS) {
    return false;
  }
  CUmemFabricHandle shareable{};
  CUmemGenericAllocationHandle imported = 0;
  const bool travels = driver_.export_handle(&shareable, made, kByFabric, 0) == CUDA_SUCCESS &&
                       driver_.import_handle(&imported, &shareable, kByFabric) == CUDA_SUCCESS;
  if (travels) driver_.release(imported);
  driver_.release(made);
  return travels;
}

bool Gpu::can_share(HandleType type) const {
  return std::ranges::find(handle_types_, type) != handle_types_.end();
}

bool Gpu::lacks_atomics_with(const CUuuid& peer) const {
  int count = 0;
  driver_.check(driver_.count_devices(&count), "cuDeviceGetCount");
  for (int index = 0; index < count; ++index) {
    CUdevice other = 0;
    CUuuid uuid{};
    driver_.check(driver_.get_device(&other, index), "cuDeviceGet");
    driver_.check(driver_.get_uuid(&uuid, other), "cuDeviceGetUuid");
    if (other == device_ || !std::ranges::equal(uuid.bytes, peer.bytes)) continue;
    int native = 0;
    driver_.check(driver_.get_peer_attribute(
                      &native, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, device_, other),
                  "cuDeviceGetP2PAttribute");
    return native == 0;
  }
  return false;
}

CUmemAllocationProp Gpu::allocation(HandleType type) const {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes = type,
          .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device_}};
}

std::size_t Gpu::granularity() const {
  if (handle_types_.empty()) {
    throw Error(ErrorCode::kUnavailable,
                concat("GPU ", device_, " can share memory neither by descriptor nor by fabric"));
  }
  const ContextScope scope(*this);
  std::size_t largest = 0;
  for (const HandleType type : handle_types_) {
    const CUmemAllocationProp properties = allocation(type);
    std::size_t bytes = 0;
    driver_.check(
        driver_.get_granularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "cuMemGetAllocationGranularity");
    largest = std::max(largest, bytes);
  }
  return largest;
}

std::size_t Gpu::multicast_granularity(int ranks) const {
  if (!has(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)) {
    throw Error(ErrorCode::kUnavailable, concat("GPU ", device_, " has no multicast"));
  }
  const ContextScope scope(*this);
  std::size_t largest = granularity();
  for (const HandleType type : handle_types_) {
    const CUmulticastObjectProp properties{
        .numDevices = static_cast<unsigned>(ranks), .size = largest, .handleTypes = type};
    std::size_t bytes = 0;
    driver_.check(driver_.get_multicast_granularity(&bytes, &properties,
                                                    CU_MULTICAST_GRANULARITY_RECOMMENDED),
                  "cuMulticastGetGranularity");
    largest = std::max(largest, bytes);
  }
  return largest;
}

}  // namespace evenmoe::detail
