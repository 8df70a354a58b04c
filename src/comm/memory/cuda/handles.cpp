#include "comm/memory/cuda/handles.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <cstdlib>
#include <optional>

#include "comm/memory/descriptors.hpp"
#include "comm/memory/mapping.hpp"

namespace evenmoe::detail {
namespace {

/// `open` makes a driver call that writes a handle.
template <class Open>
Handle adopt(const Gpu& gpu, std::string_view call, Open open) {
  CUmemGenericAllocationHandle opened = 0;
  gpu.driver().check(open(&opened), call);
  return {new CUmemGenericAllocationHandle(opened), [&gpu](CUmemGenericAllocationHandle* handle) {
            const ContextScope scope(gpu);
            gpu.driver().release(*handle);
            delete handle;
          }};
}

template <class Shareable>
Shareable export_handle(const Gpu& gpu, const Handle& handle, HandleType type) {
  Shareable shareable{};
  gpu.driver().check(gpu.driver().export_handle(&shareable, *handle, type, 0),
                     "cuMemExportToShareableHandle");
  return shareable;
}

Handle import_handle(const Gpu& gpu, int rank, void* shareable, HandleType type) {
  return adopt(gpu, concat("cuMemImportFromShareableHandle from rank ", rank),
               [&](auto* handle) { return gpu.driver().import_handle(handle, shareable, type); });
}

std::vector<Handle> share_in_process(Bootstrap& bootstrap, const std::function<Handle()>& make) {
  std::vector<Handle> handles;
  for (const std::shared_ptr<void>& handle : bootstrap.share(make)) {
    handles.push_back(std::static_pointer_cast<Handle::element_type>(handle));
  }
  return handles;
}

std::vector<Handle> share_by_descriptor(Bootstrap& bootstrap, const Gpu& gpu,
                                        const std::function<Handle()>& make) {
  std::vector<Handle> handles(bootstrap.size());
  const auto offer = [&] {
    const Handle& own = handles[bootstrap.rank()] = make();
    if (!own) return Descriptor();
    Descriptor descriptor(export_handle<int>(gpu, own, kByDescriptor));
    fcntl(descriptor.get(), F_SETFD, FD_CLOEXEC);
    return descriptor;
  };
  share_descriptors(bootstrap, offer, [&](int rank, int descriptor) {
    // The driver takes the number itself in the place of a pointer.
    auto* shareable = reinterpret_cast<void*>(static_cast<std::uintptr_t>(descriptor));
    handles[rank] = import_handle(gpu, rank, shareable, kByDescriptor);
  });
  return handles;
}

std::vector<Handle> share_by_fabric(Bootstrap& bootstrap, const Gpu& gpu,
                                    const std::function<Handle()>& make) {
  std::vector<Handle> handles(bootstrap.size());
  auto offers = bootstrap.gather([&]() -> std::optional<CUmemFabricHandle> {
    const Handle& own = handles[bootstrap.rank()] = make();
    if (!own) return std::nullopt;
    return export_handle<CUmemFabricHandle>(gpu, own, kByFabric);
  });
  bootstrap.step([&] {
    for (int rank = 0; rank < bootstrap.size(); ++rank) {
      if (rank == bootstrap.rank() || !offers[rank]) continue;
      handles[rank] = import_handle(gpu, rank, &*offers[rank], kByFabric);
    }
  });
  return handles;
}

/// Nothing stands for "auto".
std::optional<HandleType> requested_type() {
  for (const char* name : {"EVENMOE_MEM_HANDLE_TYPE", "MOONEP_MEM_HANDLE_TYPE"}) {
    const char* given = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any.
    if (given == nullptr || *given == '\0') continue;
    std::string value = given;
    std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
    if (value == "auto") break;
    if (value == "fd") return kByDescriptor;
    if (value == "fabric") return kByFabric;
    throw Error(ErrorCode::kInvalidArgument,
                concat("expected ", name, " to be 'auto', 'fd' or 'fabric', got '", given, "'"));
  }
  return std::nullopt;
}

struct Preference {
  std::optional<HandleType> requested;
  bool descriptor = false;
  bool fabric = false;
};

std::string_view request_text(const Preference& preference) {
  if (!preference.requested) return "'auto'";
  return preference.requested == kByFabric ? "'fabric'" : "'fd'";
}

HandleType decide(std::span<const Preference> all) {
  std::vector<int> no_descriptor;
  std::vector<int> no_fabric;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank].requested != all[0].requested) {
      throw Error(ErrorCode::kInvalidArgument,
                  concat("expected EVENMOE_MEM_HANDLE_TYPE to be the same on all ranks, got ",
                         request_text(all[0]), " on rank 0 and ", request_text(all[rank]),
                         " on rank ", rank));
    }
    if (!all[rank].descriptor) no_descriptor.push_back(rank);
    if (!all[rank].fabric) no_fabric.push_back(rank);
  }
  const HandleType type = all[0].requested.value_or(no_fabric.empty() ? kByFabric : kByDescriptor);
  const std::vector<int>& unable = type == kByFabric ? no_fabric : no_descriptor;
  if (unable.empty()) return type;
  throw Error(ErrorCode::kUnavailable,
              concat(ranks_text(unable), " cannot share memory by ",
                     type == kByFabric ? kFabricHandles : "file descriptor"));
}

}  // namespace

Handle create_memory(const Gpu& gpu, std::size_t bytes, HandleType type) {
  const CUmemAllocationProp properties = gpu.allocation(type);
  return adopt(gpu, concat("cuMemCreate of ", bytes, " bytes"),
               [&](auto* handle) { return gpu.driver().create(handle, bytes, &properties, 0); });
}

Handle create_multicast(const Gpu& gpu, std::size_t bytes, HandleType type, int ranks) {
  const CUmulticastObjectProp properties{
      .numDevices = static_cast<unsigned>(ranks), .size = bytes, .handleTypes = type};
  return adopt(gpu, "cuMulticastCreate",
               [&](auto* handle) { return gpu.driver().create_multicast(handle, &properties); });
}

HandleType choose_handle_type(Bootstrap& bootstrap, const Gpu& gpu) {
  const std::vector<Preference> all = bootstrap.gather([&] {
    return Preference{.requested = requested_type(),
                      .descriptor = gpu.can_share(kByDescriptor),
                      .fabric = gpu.can_share(kByFabric)};
  });
  return bootstrap.conclude([&] { return decide(all); });
}

std::vector<Handle> share_handles(Bootstrap& bootstrap, const Gpu& gpu, HandleType type,
                                  const std::function<Handle()>& make) {
  if (bootstrap.in_one_process()) return share_in_process(bootstrap, make);
  return type == kByFabric ? share_by_fabric(bootstrap, gpu, make)
                           : share_by_descriptor(bootstrap, gpu, make);
}

}  // namespace evenmoe::detail
