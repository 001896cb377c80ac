#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "support/errors.hpp"
#include "trimtab/cuda/device.hpp"

namespace trimtab::cuda {

inline void check_cuda(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  // Or the next launch would be blamed for it.
  cudaGetLastError();
  refuse<std::runtime_error>(call, ": ", cudaGetErrorString(status));
}

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

template <auto kRelease>
struct Release {
  void operator()(auto* handle) const { kRelease(handle); }
};

template <class T>
using DeviceArray = std::unique_ptr<T, Release<cudaFree>>;

// Waits for the copy.
template <class T>
DeviceArray<T> on_device(const T* values, std::size_t count) {
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, count * sizeof(T)), "cudaMalloc");
  DeviceArray<T> array(static_cast<T*>(memory));
  check_cuda(cudaMemcpy(memory, static_cast<const void*>(values), count * sizeof(T),
                        cudaMemcpyHostToDevice),
             "cudaMemcpy");
  check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  return array;
}

// Lets the GPU reach host memory while the result lives. CUDA pins a range only once, so virtual
// ranks share the pin.
std::shared_ptr<std::byte> pin(std::byte* memory, std::size_t bytes);

template <class T>
T* device_address(T* pinned) {
  void* address = nullptr;
  check_cuda(cudaHostGetDevicePointer(&address, pinned, 0), "cudaHostGetDevicePointer");
  return static_cast<T*>(address);
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

// Also loads the kernel, which under lazy loading could otherwise wait for a kernel that spins.
template <class... Parameters>
void allow_shared_memory(void (*kernel)(Parameters...), std::size_t bytes) {
  check_cuda(
      cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                           cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
      "cudaFuncSetAttribute");
}

// Makes no CUDA call within the limit that every kernel has by default.
template <class... Parameters>
void reserve_shared_memory(void (*kernel)(Parameters...), std::size_t bytes) {
  constexpr std::size_t kDefaultLimit = 48 << 10;
  if (bytes > kDefaultLimit) allow_shared_memory(kernel, bytes);
}

struct Launch {
  int blocks;
  int threads;
  std::size_t shared_bytes;
  Stream stream;
};

}  // namespace trimtab::cuda
