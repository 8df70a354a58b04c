#include "symmetric_fake_driver.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "comm/memory/cuda/gpu.hpp"
#include "core/math.hpp"
#include "team_support.hpp"

namespace evenmoe::testing {
namespace {

using Handle = CUmemGenericAllocationHandle;

struct Object {
  std::size_t bytes = 0;
  unsigned long long types = 0;
  CUdevice home = -1;    ///< Of memory.
  unsigned devices = 0;  ///< Of a multicast object; else 0.
  std::set<CUdevice> added;

  [[nodiscard]] std::size_t granule() const {
    if (devices > 0) return kMulticastGranule;
    return types == detail::kByFabric ? kFabricGranule : kGranule;
  }
};

struct State {
  FakeMachine machine;
  FakeRecord record;
  Handle issued = 0;
  std::map<Handle, int> files;
  std::map<Handle, detail::HandleType> imports;
  std::map<ino_t, Object> objects;
  std::map<CUdeviceptr, std::size_t> reservations;
  std::map<CUdeviceptr, std::size_t> mappings;
  int streams = 0;
  int green_contexts = 0;
  int green_streams = 0;
};

std::mutex mutex;
State state;
thread_local std::vector<CUdevice> contexts;  // Their devices, the current one last.
thread_local int calls_to_failure = 0;

template <class Work>
CUresult call(Work work) {
  const std::scoped_lock lock(mutex);
  EXPECT_FALSE(contexts.empty()) << "no context is current";
  work();
  return CUDA_SUCCESS;
}

template <class Work>
CUresult fallible(Work work) {
  const bool fails = calls_to_failure == 1;
  if (calls_to_failure > 0) --calls_to_failure;
  return fails ? CUDA_ERROR_OUT_OF_MEMORY : call(work);
}

template <class Value, class Given>
CUresult give(Value* out, Given value) {
  *out = value;
  return CUDA_SUCCESS;
}

Object& object(Handle handle) {
  struct stat status{};
  fstat(state.files.at(handle), &status);
  return state.objects[status.st_ino];
}

Handle adopt(int file) { return state.files.emplace(++state.issued, file).first->first; }

/// Like real memory, it starts dirty.
Handle create(const Object& made) {
  EXPECT_EQ(made.bytes % made.granule(), 0);
  const int file = memfd_create("fake", MFD_CLOEXEC);
  const std::string dirt(made.bytes, 'x');
  EXPECT_EQ(write(file, dirt.data(), dirt.size()), std::ssize(dirt));
  const Handle handle = adopt(file);
  object(handle) = made;
  return handle;
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

void add_devices(detail::Driver& driver) {
  driver.error_name = [](CUresult, const char** name) { return give(name, "FAKE_ERROR"); };
  driver.error_text = [](CUresult, const char** text) { return give(text, "injected"); };
  driver.count_devices = [](int* count) { return give(count, state.machine.gpus); };
  driver.get_device = [](CUdevice* device, int index) { return give(device, index); };
  driver.get_uuid = [](CUuuid* uuid, CUdevice device) {
    return give(uuid, CUuuid{{static_cast<char>(device)}});
  };
  driver.get_attribute = [](int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return give(value, 9);
    return give(value,
                attribute != CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED || state.machine.multicast);
  };
  driver.get_peer_attribute = [](int* value, CUdevice_P2PAttribute, CUdevice from, CUdevice to) {
    if (from == to) return CUDA_ERROR_INVALID_DEVICE;
    const std::set<int>& slow = state.machine.over_pcie;
    return give(value, !slow.contains(from) && !slow.contains(to));
  };
  driver.retain_context = [](CUcontext* context, CUdevice device) {
    return give(context, static_cast<CUcontext>(pointer(device)));
  };
  driver.push_context = [](CUcontext context) {
    contexts.push_back(static_cast<CUdevice>(reinterpret_cast<std::uintptr_t>(context)));
    return CUDA_SUCCESS;
  };
  driver.pop_context = [](CUcontext*) {
    contexts.pop_back();
    return CUDA_SUCCESS;
  };
  driver.synchronize_context = [] { return call([] { ++state.record.synchronizations; }); };
  driver.create_stream = [](CUstream* stream, unsigned flags) {
    EXPECT_EQ(flags, CU_STREAM_NON_BLOCKING);
    *stream = nullptr;
    return fallible([] { ++state.streams; });
  };
  driver.synchronize_stream = [](CUstream) { return fallible([] {}); };
  driver.destroy_stream = [](CUstream stream) {
    return call([&] { --(stream == nullptr ? state.streams : state.green_streams); });
  };
  driver.fill = [](CUdeviceptr start, unsigned char value, std::size_t bytes, CUstream) {
    return fallible([&] { std::memset(pointer(start), value, bytes); });
  };
}

void add_handles(detail::Driver& driver) {
  driver.get_granularity = [](std::size_t* bytes, const CUmemAllocationProp* properties, auto) {
    return give(bytes, Object{.types = properties->requestedHandleTypes}.granule());
  };
  driver.create = [](Handle* handle, std::size_t bytes, const CUmemAllocationProp* properties,
                     auto) {
    const auto type = properties->requestedHandleTypes;
    if (type == detail::kByFabric && !state.machine.fabric.contains(properties->location.id)) {
      return CUDA_ERROR_NOT_PERMITTED;
    }
    return fallible([&] {
      *handle = create({.bytes = bytes, .types = type, .home = properties->location.id});
    });
  };
  driver.release = [](Handle handle) {
    return call([&] {
      close(state.files.at(handle));
      state.files.erase(handle);
    });
  };
  driver.export_handle = [](void* out, Handle handle, detail::HandleType type, auto) {
    if (type == detail::kByFabric && !state.machine.imex) return CUDA_ERROR_NOT_PERMITTED;
    return fallible([&] {
      EXPECT_EQ(object(handle).types, type);
      const int file =
          type == detail::kByFabric ? state.files.at(handle) : dup(state.files.at(handle));
      std::memcpy(out, &file, sizeof file);
    });
  };
  driver.import_handle = [](Handle* handle, void* shareable, detail::HandleType type) {
    return fallible([&] {
      int file = static_cast<int>(reinterpret_cast<std::uintptr_t>(shareable));
      if (type == detail::kByFabric) std::memcpy(&file, shareable, sizeof file);
      *handle = adopt(dup(file));
      EXPECT_EQ(object(*handle).types, type);
      state.imports[*handle] = type;
    });
  };
}

void add_addresses(detail::Driver& driver) {
  constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS;
  driver.reserve_addresses = [](CUdeviceptr* start, std::size_t bytes, std::size_t alignment, auto,
                                auto) {
    return fallible([&] {
      // No better aligned than was asked for.
      ASSERT_TRUE(std::has_single_bit(alignment));
      const std::size_t roomy = bytes + (3 * alignment);
      const auto first =
          reinterpret_cast<CUdeviceptr>(mmap(nullptr, roomy, PROT_NONE, kReserved, -1, 0));
      *start = detail::round_up<CUdeviceptr>(first, 2 * alignment) + alignment;
      munmap(pointer(first), *start - first);
      munmap(pointer(*start + bytes), first + roomy - *start - bytes);
      state.reservations[*start] = bytes;
    });
  };
  driver.free_addresses = [](CUdeviceptr start, std::size_t bytes) {
    return call([&] {
      EXPECT_EQ(state.mappings.lower_bound(start), state.mappings.lower_bound(start + bytes));
      EXPECT_EQ(state.reservations.extract(start).mapped(), bytes);
      munmap(pointer(start), bytes);
    });
  };
  driver.map = [](CUdeviceptr start, std::size_t bytes, auto, Handle handle, auto) {
    return fallible([&] {
      const auto [first, reserved] = *std::prev(state.reservations.upper_bound(start));
      ASSERT_LE(start + bytes, first + reserved);
      EXPECT_EQ(object(handle).bytes, bytes);
      EXPECT_EQ(start % object(handle).granule(), 0);
      if (state.imports.contains(handle)) state.record.imported.insert(state.imports[handle]);
      EXPECT_EQ(object(handle).added.size(), object(handle).devices) << "this would block";
      EXPECT_TRUE(state.mappings.emplace(start, bytes).second);
      EXPECT_NE(
          mmap(pointer(start), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, state.files.at(handle), 0),
          MAP_FAILED);
    });
  };
  driver.unmap = [](CUdeviceptr start, std::size_t bytes) {
    return call([&] {
      EXPECT_EQ(state.mappings.extract(start).mapped(), bytes);
      EXPECT_NE(mmap(pointer(start), bytes, PROT_NONE, kReserved | MAP_FIXED, -1, 0), MAP_FAILED);
    });
  };
  driver.set_access = [](CUdeviceptr start, std::size_t bytes, const CUmemAccessDesc* access,
                         auto) {
    return fallible([&] {
      EXPECT_EQ(state.mappings.at(start), bytes);
      EXPECT_EQ(access->location.id, contexts.back());
      EXPECT_EQ(access->flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
      mprotect(pointer(start), bytes, PROT_READ | PROT_WRITE);
    });
  };
}

void add_multicast(detail::Driver& driver) {
  driver.get_multicast_granularity = [](std::size_t* bytes, auto, auto) {
    return give(bytes, kMulticastGranule);
  };
  driver.create_multicast = [](Handle* handle, const CUmulticastObjectProp* wish) {
    return fallible([&] {
      *handle =
          create({.bytes = wish->size, .types = wish->handleTypes, .devices = wish->numDevices});
    });
  };
  driver.add_device = [](Handle handle, CUdevice device) {
    return fallible([&] { EXPECT_TRUE(object(handle).added.insert(device).second); });
  };
  driver.bind = [](Handle handle, auto, Handle memory, auto, std::size_t bytes, auto) {
    return fallible([&] {
      EXPECT_EQ(object(handle).added.size(), object(handle).devices) << "this would block";
      EXPECT_EQ(object(memory).bytes, bytes);
      EXPECT_TRUE(object(handle).added.contains(object(memory).home));
      EXPECT_NE(object(memory).types, detail::kUnshared) << "a shareable object takes no other";
      ++state.record.bindings;
    });
  };
  driver.unbind = [](Handle handle, CUdevice device, auto, std::size_t bytes) {
    return call([&] {
      EXPECT_EQ(object(handle).bytes, bytes);
      EXPECT_TRUE(object(handle).added.contains(device));
      --state.record.bindings;
    });
  };
}

/// A description is its number of SMs, and a green context or stream its ordinal.
void add_partitions(detail::Driver& driver) {
  driver.get_resource = [](CUdevice, CUdevResource* resource, auto) {
    return give(&resource->sm, CUdevSmResource{.smCount = state.machine.sms});
  };
  driver.split_resource = [](CUdevResource* groups, unsigned* count, auto, auto, unsigned flags,
                             unsigned least) {
    const unsigned unit = flags == 0 ? 8 : 2;
    const unsigned share = (least + unit - 1) / unit * unit;
    const unsigned usable = flags == 0 ? state.machine.coscheduled : state.machine.sms;
    *count = std::min(*count, usable / share);
    for (unsigned group = 0; group < *count; ++group) groups[group].sm.smCount = share;
    return give(&state.record.split_flags, flags);
  };
  driver.describe_resources = [](CUdevResourceDesc* description, CUdevResource* group, auto) {
    *description = static_cast<CUdevResourceDesc>(pointer(group->sm.smCount));
    return fallible([] {});
  };
  driver.create_green_context = [](CUgreenCtx* context, CUdevResourceDesc description, auto,
                                   unsigned flags) {
    EXPECT_EQ(flags, CU_GREEN_CTX_DEFAULT_STREAM);
    return fallible([&] {
      state.record.partitions.push_back(reinterpret_cast<std::uintptr_t>(description));
      *context = static_cast<CUgreenCtx>(pointer(++state.green_contexts));
    });
  };
  driver.destroy_green_context = [](CUgreenCtx) {
    return call([] { state.record.partitions.pop_back(); });
  };
  driver.create_green_stream = [](CUstream* stream, CUgreenCtx context, unsigned flags, auto) {
    EXPECT_EQ(flags, CU_STREAM_NON_BLOCKING);
    *stream = reinterpret_cast<CUstream>(context);
    return fallible([] { ++state.green_streams; });
  };
}

}  // namespace

FakeDriver::FakeDriver(const FakeMachine& machine) : descriptors_(open_descriptors()) {
  static detail::Driver driver;
  for (const auto add : {add_devices, add_handles, add_addresses, add_multicast, add_partitions}) {
    add(driver);
  }
  state = {.machine = machine};
  detail::Gpu::use_driver(&driver);
}

FakeDriver::~FakeDriver() {
  detail::Gpu::use_driver(nullptr);
  EXPECT_TRUE(state.files.empty());
  EXPECT_TRUE(state.reservations.empty());
  EXPECT_TRUE(state.mappings.empty());
  EXPECT_EQ(state.record.bindings, 0);
  EXPECT_EQ(state.streams, 0);
  EXPECT_EQ(state.green_streams, std::ssize(state.record.partitions));
  EXPECT_TRUE(contexts.empty());
  EXPECT_EQ(open_descriptors(), descriptors_);
}

FakeRecord FakeDriver::record() const {
  const std::scoped_lock lock(mutex);
  return state.record;
}

void FakeDriver::fail_call(int count) { calls_to_failure = count; }

bool FakeDriver::failure_pending() { return calls_to_failure > 0; }

}  // namespace evenmoe::testing
