#include "evenmoe/symmetric.hpp"

#include "comm/bootstrap/deadline.hpp"
#include "comm/memory/mapping.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::comm {
namespace {

using detail::concat;

constexpr std::string_view kOperation = "SymmetricMemory";
/// Far beyond any machine, and small enough that a whole range cannot overflow.
constexpr std::size_t kMaxChunkBytes = std::size_t{1} << 48;

template <class Value>
[[noreturn]] void refuse(std::string_view argument, std::string_view expected, const Value& got) {
  throw Error(ErrorCode::kInvalidArgument,
              concat("expected ", argument, " to ", expected, ", got ", got));
}

void check_ranks(std::string_view argument, int ranks) {
  if (ranks < 1 || ranks > kMaxRanks) refuse(argument, concat("be from 1 to ", kMaxRanks), ranks);
}

std::size_t plain_unit(Device device) {
  return device.type == DeviceType::kCpu ? detail::host_granularity()
                                         : detail::cuda_granularity(device.index);
}

std::size_t multicast_unit(Device device, int ranks) {
  if (device.type == DeviceType::kCpu) {
    throw Error(ErrorCode::kUnavailable, "the CPU has no multicast");
  }
  return detail::cuda_multicast_granularity(device.index, ranks);
}

void check_size(std::string_view name, std::size_t bytes, std::size_t unit) {
  if (bytes > kMaxChunkBytes) refuse(name, concat("be at most ", kMaxChunkBytes), bytes);
  if (bytes % unit != 0) refuse(name, concat("be a multiple of ", unit), bytes);
}

void check(const SymmetricOptions& options, int ranks) {
  check_ranks("the team's size", ranks);
  detail::check_timeout(options.timeout);
  if (options.owner && (*options.owner < 0 || *options.owner >= ranks)) {
    refuse("owner", concat("be from 0 to ", ranks - 1), *options.owner);
  }
  if (options.owner && options.multicast) {
    refuse("owner", "be absent with multicast", *options.owner);
  }
  if (options.chunk_bytes == 0) refuse("chunk_bytes", "be positive", 0);
  const std::size_t unit = plain_unit(options.device);
  check_size("chunk_bytes", options.chunk_bytes,
             options.multicast ? multicast_unit(options.device, ranks) : unit);
  check_size("local_bytes", options.local_bytes, unit);
}

void check_agreement(std::span<const SymmetricOptions> all) {
  const auto agree = [&](std::string_view name, auto text) {
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (text(all[rank]) == text(all[0])) continue;
      throw Error(ErrorCode::kInvalidArgument,
                  concat(kOperation, ": expected ", name, " to be the same on all ranks, got ",
                         text(all[0]), " on rank 0 and ", text(all[rank]), " on rank ", rank));
    }
  };
  using Options = const SymmetricOptions&;
  agree("device",
        [](Options own) { return concat(own.device.type == DeviceType::kCpu ? "cpu" : "cuda"); });
  agree("chunk_bytes", [](Options own) { return own.chunk_bytes; });
  agree("owner", [](Options own) { return own.owner ? concat(*own.owner) : "none"; });
  agree("local_bytes", [](Options own) { return own.local_bytes; });
  agree("multicast", [](Options own) { return concat(std::boolalpha, own.multicast); });
}

}  // namespace

std::size_t granularity(Device device) {
  return detail::in_operation("granularity", [&] { return plain_unit(device); });
}

std::size_t multicast_granularity(Device device, int ranks) {
  return detail::in_operation("multicast_granularity", [&] {
    check_ranks("ranks", ranks);
    return multicast_unit(device, ranks);
  });
}

SymmetricMemory::SymmetricMemory(Team& team, const SymmetricOptions& options) {
  detail::Bootstrap bootstrap(team, kOperation, detail::timeout_or_default(options.timeout));
  check_agreement(bootstrap.gather([&] {
    check(options, team.size());
    return options;
  }));
  detail::Mapping mapping = options.device.type == DeviceType::kCpu
                                ? detail::map_host_memory(bootstrap, options)
                                : detail::map_cuda_memory(bootstrap, options);
  mapping_ = std::move(mapping.owner);
  data_ = mapping.data;
  multicast_data_ = mapping.multicast_data;
  bytes_ = detail::shared_bytes(options, team.size()) + options.local_bytes;
}

}  // namespace evenmoe::comm
