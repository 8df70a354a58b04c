// evenmoe allocates nothing: it works on views of the caller's memory. This is the example's.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#include <evenmoe/tensor.hpp>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

/// Owns memory on the CPU or on the current GPU.
class Buffer {
 public:
  Buffer(evenmoe::Device device, std::size_t bytes) : device_(device), bytes_(bytes) {
#ifdef WITH_CUDA
    if (device.type == evenmoe::DeviceType::kCuda) {
      void* memory = nullptr;
      check(cudaMalloc(&memory, bytes));
      memory_.reset(memory, cudaFree);
      return;
    }
#endif
    memory_.reset(::operator new(bytes), [](void* memory) { ::operator delete(memory); });
  }

  template <class T>
  Buffer(evenmoe::Device device, const std::vector<T>& values)
      : Buffer(device, values.size() * sizeof(T)) {
    copy(data(), values.data());
  }

  [[nodiscard]] void* data() const { return memory_.get(); }

  /// On a GPU, this waits for the work queued on the default stream.
  template <class T>
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(bytes_ / sizeof(T));
    copy(values.data(), data());
    return values;
  }

 private:
  void copy(void* to, const void* from) const {
    if (device_.type == evenmoe::DeviceType::kCpu) {
      std::memcpy(to, from, bytes_);
      return;
    }
#ifdef WITH_CUDA
    check(cudaMemcpy(to, from, bytes_, cudaMemcpyDefault));
#endif
  }

  std::shared_ptr<void> memory_;
  evenmoe::Device device_;
  std::size_t bytes_;
};
