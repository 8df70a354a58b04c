#include "evenmoe/symmetric.hpp"

#include "arguments.hpp"

namespace evenmoe::python {
namespace {

/// Capsules of the range as bytes, and of its multicast view or None.
std::pair<nb::object, nb::object> symmetric_memory(comm::Team& team, Device device,
                                                   std::size_t chunk_bytes,
                                                   std::optional<int> owner,
                                                   std::size_t local_bytes, bool multicast,
                                                   double timeout) {
  const comm::SymmetricOptions options{.device = device,
                                       .chunk_bytes = chunk_bytes,
                                       .owner = owner,
                                       .local_bytes = local_bytes,
                                       .multicast = multicast,
                                       .timeout = timeout};
  const auto memory = make_without_gil<const comm::SymmetricMemory>(team, options);
  const auto tensor = [&](std::byte* data, std::size_t bytes) -> nb::object {
    if (data == nullptr) return nb::none();
    return to_dlpack({data, DType::kUInt8, {static_cast<Int>(bytes)}, device}, memory);
  };
  return {tensor(memory->data(), memory->bytes()), tensor(memory->multicast_data(), chunk_bytes)};
}

std::vector<std::uintptr_t> partition_gpu(int index, int parts) {
  std::vector<std::uintptr_t> handles;
  for (const Stream stream : comm::partition_gpu(Device::cuda(index), parts)) {
    handles.push_back(reinterpret_cast<std::uintptr_t>(stream.handle));
  }
  return handles;
}

}  // namespace

void bind_symmetric(nb::module_& module) {
  module.def("granularity", &comm::granularity, WithoutGil());
  module.def("multicast_granularity", &comm::multicast_granularity, WithoutGil());
  module.def("symmetric_memory", &symmetric_memory);
  module.def("partition_gpu", &partition_gpu, WithoutGil());
}

}  // namespace evenmoe::python
