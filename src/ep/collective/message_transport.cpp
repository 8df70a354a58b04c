#include "ep/collective/message_transport.hpp"

#include <climits>
#include <utility>

#include "comm/bootstrap/bootstrap.hpp"

namespace evenmoe::detail {

MessageTransport::MessageTransport(const TransportConfig& agreed) : Transport(agreed) {
  Bootstrap(*config.team, "Buffer", config.options.timeout).step([&] {
    device_ = make_device_ops(config.options.device);
    // No kernel here waits for a link. None starts early, or a matmul might overtake the replicas.
    ep::BufferOptions on_device = config.options;
    on_device.sms = config.local_sms > 0 ? config.local_sms : INT_MAX;
    on_device.overlap_launches = false;
    make_executor(on_device);
  });
}

void MessageTransport::connect(AbortFlag flag) {
  const comm::CommunicatorOptions link{.device = config.options.device,
                                       .timeout = config.options.timeout};
  engine_ =
      make_progress_engine(connect_link(*config.team, link, config.site), link, std::move(flag));
  stream_ordered_ = engine_->stream_ordered();
}

Allocation MessageTransport::allocate(std::string_view operation, std::size_t bytes) {
  Allocation memory;
  Bootstrap(*config.team, operation, config.options.timeout).step([&] {
    memory.data = allocate_alone(bytes);
  });
  return memory;
}

std::byte* MessageTransport::allocate_alone(std::size_t bytes) {
  std::byte* const memory = keep<std::byte>(bytes, /*on_host=*/false).get();
  memory_bytes_ += bytes;
  return memory;
}

void MessageTransport::transfer(Steps batch, Stream stream) const {
  const comm::Work work = engine_->post(std::move(batch), stream);
  if (stream_ordered()) return;
  try {
    work.wait();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kInvalidArgument) throw;
    throw Error(error.code(), concat(error.what(),
                                     "; all ranks must make the same calls, with the same plan, "
                                     "shapes, types, options and frozen parameters"));
  }
}

}  // namespace evenmoe::detail
