// Symmetric memory on GPUs: each rank maps every rank's allocation into one reserved range.
#include "comm/memory/mapping.hpp"

#include <algorithm>
#include <atomic>
#include <optional>

#include "comm/memory/cuda/handles.hpp"
#include "core/message.hpp"
#include "evenmoe/error.hpp"

namespace evenmoe::detail {
namespace {

/// Reserved addresses, which are filled from the start. The GPU's context must be current.
class Range {
 public:
  Range(const Gpu& gpu, std::size_t bytes, std::size_t alignment)
      : gpu_(gpu), driver_(gpu.driver()), bytes_(bytes) {
    driver_.check(driver_.reserve_addresses(&start_, bytes, alignment, 0, 0),
                  "cuMemAddressReserve");
  }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    for (const Piece& piece : pieces_) driver_.unmap(piece.start, piece.bytes);
    driver_.free_addresses(start_, bytes_);
  }

  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(start_); }

  void append(const Handle& handle, std::size_t bytes, std::string_view what) {
    const CUdeviceptr start =
        pieces_.empty() ? start_ : pieces_.back().start + pieces_.back().bytes;
    driver_.check(driver_.map(start, bytes, 0, *handle, 0), concat("cuMemMap of ", what));
    pieces_.push_back({.handle = handle, .start = start, .bytes = bytes});
    const CUmemAccessDesc access{
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu_.device()},
        .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    driver_.check(driver_.set_access(start, bytes, &access, 1), concat("cuMemSetAccess to ", what));
  }

  /// On a stream of its own, so that it waits for no other work.
  void zero_last_piece() const {
    CUstream stream = nullptr;
    driver_.check(driver_.create_stream(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
    const CUresult filled = driver_.fill(pieces_.back().start, 0, pieces_.back().bytes, stream);
    const CUresult finished = driver_.synchronize_stream(stream);
    driver_.destroy_stream(stream);
    driver_.check(filled, "cuMemsetD8Async");
    driver_.check(finished, "cuStreamSynchronize");
  }

 private:
  struct Piece {
    Handle handle;
    CUdeviceptr start = 0;
    std::size_t bytes = 0;
  };

  const Gpu& gpu_;
  const Driver& driver_;
  CUdeviceptr start_ = 0;
  std::size_t bytes_;
  std::vector<Piece> pieces_;
};

/// All that one rank maps. It undoes whatever part was done.
class Memory {
 public:
  Memory(const Gpu& gpu, const comm::SymmetricOptions& options) : gpu_(gpu), options_(options) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    const ContextScope scope(gpu_);
    // Unmapping does not wait for the kernels that use the memory.
    if (handed_out_) gpu_.driver().synchronize_context();
    view_.reset();
    if (bound_) gpu_.driver().unbind(*bound_, gpu_.device(), 0, options_.chunk_bytes);
    bound_.reset();
    range_.reset();
  }

  /// Maps the chunks that are not null, then a private one. `zeroes` says which are ours to clear.
  template <class Predicate>
  void map(std::span<const Handle> chunks, Predicate zeroes) {
    const std::size_t shared = shared_bytes(options_, static_cast<int>(chunks.size()));
    range_.emplace(gpu_, shared + options_.local_bytes, gpu_.granularity());
    for (int rank = 0; rank < std::ssize(chunks); ++rank) {
      if (!chunks[rank]) continue;
      range_->append(chunks[rank], options_.chunk_bytes, concat("rank ", rank, "'s chunk"));
      if (zeroes(rank)) range_->zero_last_piece();
    }
    if (options_.local_bytes > 0) {
      range_->append(create_memory(gpu_, options_.local_bytes, kUnshared), options_.local_bytes,
                     "the private chunk");
      range_->zero_last_piece();
    }
  }

  void add_multicast(Bootstrap& bootstrap, HandleType type, const Handle& own_chunk) {
    const Driver& driver = gpu_.driver();
    const std::size_t bytes = options_.chunk_bytes;
    const Handle object = share_handles(bootstrap, gpu_, type, [&] {
                            return bootstrap.rank() == 0
                                       ? create_multicast(gpu_, bytes, type, bootstrap.size())
                                       : nullptr;
                          }).front();
    // Binding blocks for good unless every GPU has been added, so that is a step of its own.
    bootstrap.step(
        [&] { driver.check(driver.add_device(*object, gpu_.device()), "cuMulticastAddDevice"); });
    bootstrap.step([&] {
      driver.check(driver.bind(*object, 0, *own_chunk, 0, bytes, 0), "cuMulticastBindMem");
      bound_ = object;
      view_.emplace(gpu_, bytes, gpu_.multicast_granularity(bootstrap.size()));
      view_->append(object, bytes, "the multicast object");
    });
  }

  static Mapping hand_out(const std::shared_ptr<Memory>& memory) {
    memory->handed_out_ = true;
    return {.owner = memory,
            .data = memory->range_->data(),
            .multicast_data = memory->view_ ? memory->view_->data() : nullptr};
  }

 private:
  const Gpu& gpu_;
  comm::SymmetricOptions options_;
  std::optional<Range> range_;
  std::optional<Range> view_;
  Handle bound_;
  std::atomic<bool> handed_out_ = false;
};

/// For each rank, the lowest rank on its GPU.
std::vector<int> first_on_same_gpu(std::span<const CUuuid> gpus) {
  std::vector<int> firsts;
  for (const CUuuid& own : gpus) {
    const auto same = [&](const CUuuid& other) {
      return std::ranges::equal(own.bytes, other.bytes);
    };
    firsts.push_back(static_cast<int>(std::ranges::find_if(gpus, same) - gpus.begin()));
  }
  return firsts;
}

/// The lowest rank whose GPU a lower one has too.
std::optional<int> first_to_share(std::span<const int> firsts) {
  for (int rank = 0; rank < std::ssize(firsts); ++rank) {
    if (firsts[rank] != rank) return rank;
  }
  return std::nullopt;
}

void check_distinct(std::span<const int> firsts) {
  if (const std::optional<int> rank = first_to_share(firsts)) {
    throw Error(ErrorCode::kUnavailable, concat("multicast needs a GPU for each rank, and ranks ",
                                                firsts[*rank], " and ", *rank, " share one"));
  }
}

}  // namespace

std::size_t cuda_granularity(int device) { return Gpu::at(device).granularity(); }

std::size_t cuda_multicast_granularity(int device, int ranks) {
  return Gpu::at(device).multicast_granularity(ranks);
}

void require_peer_atomics(Bootstrap& bootstrap, int device) {
  const std::vector<CUuuid> gpus = bootstrap.gather([&] { return Gpu::at(device).uuid(); });
  bootstrap.step([&] {
    for (int rank = 0; rank < bootstrap.size(); ++rank) {
      if (!Gpu::at(device).lacks_atomics_with(gpus[rank])) continue;
      throw Error(ErrorCode::kUnavailable,
                  concat("the link to rank ", rank, "'s GPU has no native atomics"));
    }
  });
}

bool any_share_a_gpu(Bootstrap& bootstrap, int device) {
  const std::vector<CUuuid> gpus = bootstrap.gather([&] { return Gpu::at(device).uuid(); });
  return first_to_share(first_on_same_gpu(gpus)).has_value();
}

Mapping map_cuda_memory(Bootstrap& bootstrap, const comm::SymmetricOptions& options) {
  const Gpu& gpu = Gpu::at(options.device.index);
  const ContextScope scope(gpu);
  const HandleType type = choose_handle_type(bootstrap, gpu);
  const std::vector<int> firsts = first_on_same_gpu(bootstrap.gather([&] { return gpu.uuid(); }));
  if (options.multicast) bootstrap.conclude([&] { check_distinct(firsts); });

  const std::vector<Handle> chunks = share_handles(bootstrap, gpu, type, [&] {
    const bool gives = options.owner.value_or(bootstrap.rank()) == bootstrap.rank();
    return gives ? create_memory(gpu, options.chunk_bytes, type) : nullptr;
  });

  // Threads on one GPU take the same addresses where they can: running kernels are only promised
  // to see each other's stores through one mapping, and aliases would crowd the TLB.
  if (bootstrap.in_one_process() && first_to_share(firsts) && options.local_bytes == 0 &&
      !options.multicast) {
    const int first = firsts[bootstrap.rank()];
    const auto ranges = bootstrap.share([&]() -> std::shared_ptr<Memory> {
      if (bootstrap.rank() != first) return nullptr;
      auto memory = std::make_shared<Memory>(gpu, options);
      memory->map(chunks, [&](int rank) { return firsts[rank] == first; });
      return memory;
    });
    return Memory::hand_out(std::static_pointer_cast<Memory>(ranges[first]));
  }

  const auto memory = std::make_shared<Memory>(gpu, options);
  bootstrap.step([&] { memory->map(chunks, [&](int rank) { return rank == bootstrap.rank(); }); });
  if (options.multicast) memory->add_multicast(bootstrap, type, chunks[bootstrap.rank()]);
  return Memory::hand_out(memory);
}

}  // namespace evenmoe::detail
