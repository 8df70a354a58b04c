// Symmetric memory on the CPU: one nameless file holds all the chunks. Its pages come into being
// when they are first touched, so it does not matter which rank made it, and each rank needs just
// one mapping however large the team.
#include <sys/mman.h>

#include "comm/memory/descriptors.hpp"
#include "comm/memory/mapping.hpp"

namespace evenmoe::detail {
namespace {

void* map(void* address, std::size_t bytes, int flags, int file) {
  void* mapped = mmap(address, bytes, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, file, 0);
  if (mapped == MAP_FAILED) throw_errno("mmap");
  return mapped;
}

}  // namespace

std::size_t host_granularity() { return sysconf(_SC_PAGESIZE); }

Mapping map_host_memory(Bootstrap& bootstrap, const comm::SymmetricOptions& options) {
  const std::size_t shared = shared_bytes(options, bootstrap.size());
  const std::size_t total = shared + options.local_bytes;
  std::shared_ptr<void> range;
  const auto attach = [&](int /*rank*/, int file) {
    range = {map(nullptr, total, MAP_PRIVATE | MAP_ANONYMOUS, -1),
             [total](void* address) { munmap(address, total); }};
    map(range.get(), shared, MAP_SHARED | MAP_FIXED, file);
  };
  const auto create = [&] {
    if (bootstrap.rank() != options.owner.value_or(0)) return Descriptor();
    Descriptor file(memfd_create("evenmoe", MFD_CLOEXEC), "memfd_create");
    if (ftruncate(file.get(), static_cast<off_t>(shared)) != 0) throw_errno("ftruncate");
    attach(bootstrap.rank(), file.get());
    return file;
  };
  if (bootstrap.in_one_process() && options.local_bytes == 0) {
    // Threads use one range: ThreadSanitizer sees no race between two addresses of one page.
    const auto ranges = bootstrap.share([&] {
      create();
      return range;
    });
    range = ranges[options.owner.value_or(0)];
  } else {
    share_descriptors(bootstrap, create, attach);
  }
  return {.owner = range, .data = static_cast<std::byte*>(range.get())};
}

}  // namespace evenmoe::detail
