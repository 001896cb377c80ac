// The CUDA runtime and driver calls that trimtab makes, for one emulated sm_90 device.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>

#include "emulator.hpp"
#include "support/errors.hpp"
#include "support/worker.hpp"

// CUDA's own names and signatures, and its manual ownership.
// NOLINTBEGIN(readability-*, *-owning-memory, *-no-int-to-ptr, *-vararg, *-array-to-pointer-decay)

struct CUstream_st {
  trimtab::Worker worker;
};

struct CUevent_st {
  std::shared_future<void> done;
};

namespace trimtab::emulator {
namespace {

constexpr int kMostSharedBytes = 227 << 10;

struct Allocation {
  int process;
  int descriptor;
  std::size_t bytes;
};

struct Device {
  std::mutex mutex;
  std::map<void*, Allocation> allocations;
  std::map<const void*, std::size_t> shared_limits;
};

// Never destroyed: Python may free a tensor while the process exits.
Device& device() {
  static Device& state = *new Device;
  return state;
}

void* map(const Allocation& allocation) {
  void* memory =
      mmap(nullptr, allocation.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, allocation.descriptor, 0);
  require(memory != MAP_FAILED, "cannot map device memory");
  const std::scoped_lock lock(device().mutex);
  device().allocations[memory] = allocation;
  return memory;
}

// Tests name a fault in the environment.
bool is_fault_injected(std::string_view name) {
  const char* fault = std::getenv("TRIMTAB_EMULATED_FAULT");  // NOLINT(concurrency-mt-unsafe)
  return fault != nullptr && name == fault;
}

template <class T>
cudaError_t give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return cudaSuccess;
}

cudaError_t later(cudaStream_t stream, const std::function<void()>& work) {
  enqueue(stream, work);
  return cudaSuccess;
}

CUresult wait_value(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned flags) {
  const auto holds = [=] {
    const auto beyond =
        static_cast<int64_t>(std::atomic_ref(*reinterpret_cast<uint64_t*>(address)).load() - value);
    return flags == CU_STREAM_WAIT_VALUE_EQ ? beyond == 0 : beyond >= 0;
  };
  later(stream, [=] {
    while (!holds()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  });
  return CUDA_SUCCESS;
}

CUresult write_value(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned) {
  later(stream, [=] { std::atomic_ref(*reinterpret_cast<uint64_t*>(address)).store(value); });
  return CUDA_SUCCESS;
}

}  // namespace

void enqueue(void* stream, const std::function<void()>& work) {
  if (stream == nullptr) return work();
  static_cast<cudaStream_t>(stream)->worker.submit([work](const std::stop_token&) { work(); });
}

void check_shared_memory(const void* kernel, std::size_t bytes) {
  const std::scoped_lock lock(device().mutex);
  require(bytes <= device().shared_limits.emplace(kernel, 48 << 10).first->second,
          "too much shared memory");
}

}  // namespace trimtab::emulator

using namespace trimtab::emulator;

cudaError_t cudaDriverGetVersion(int* version) {
  return give(version, is_fault_injected("old driver") ? 12040 : CUDART_VERSION);
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "refused by the emulator"; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return give(index, 0); }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) return give(value, kMostSharedBytes);
  if (attribute == cudaDevAttrMultiProcessorCount) return give(value, 132);
  return attribute == cudaDevAttrComputeCapabilityMajor ? give(value, 9) : cudaErrorInvalidValue;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  const std::scoped_lock lock(device().mutex);
  device().shared_limits[kernel] = bytes;
  return bytes <= kMostSharedBytes ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return give(function, reinterpret_cast<void*>(std::string_view(name) == "cuStreamWaitValue64"
                                                    ? wait_value
                                                    : write_value));
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const int descriptor = memfd_create("emulated-gpu", MFD_CLOEXEC);
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) return cudaErrorMemoryAllocation;
  return give(memory,
              std::memset(map({.process = getpid(), .descriptor = descriptor, .bytes = bytes}),
                          0xcd, bytes));
}

cudaError_t cudaFree(void* memory) {
  const std::scoped_lock lock(device().mutex);
  const Allocation allocation = device().allocations.extract(memory).mapped();
  munmap(memory, allocation.bytes);
  close(allocation.descriptor);
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory) {
  const std::scoped_lock lock(device().mutex);
  std::memcpy(handle, &device().allocations.at(memory), sizeof(Allocation));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned) {
  Allocation allocation{};
  std::memcpy(&allocation, &handle, sizeof(Allocation));
  if (allocation.process == getpid()) return cudaErrorInvalidValue;
  allocation.descriptor =
      open(trimtab::concat("/proc/", allocation.process, "/fd/", allocation.descriptor).c_str(),
           O_RDWR | O_CLOEXEC);
  return give(memory, map(allocation));
}

cudaError_t cudaIpcCloseMemHandle(void* memory) { return cudaFree(memory); }
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return cudaMalloc(memory, bytes);
}
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
cudaError_t cudaHostRegister(void*, size_t, unsigned) { return cudaSuccess; }
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
cudaError_t cudaHostGetDevicePointer(void** address, void* host, unsigned) {
  return give(address, host);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return later(stream, [=] { std::memset(to, value, bytes); });
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return later(stream, [=] { std::memcpy(to, from, bytes); });
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

#if CUDART_VERSION >= 13000
cudaError_t cudaMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* bytes,
                                 size_t count, cudaMemcpyAttributes*, size_t*, size_t,
                                 cudaStream_t stream) {
#else
cudaError_t cudaMemcpyBatchAsync(void** to, void** from, size_t* bytes, size_t count,
                                 cudaMemcpyAttributes*, size_t*, size_t, size_t*,
                                 cudaStream_t stream) {
#endif
  require(!is_fault_injected("old driver"), "cudaMemcpyBatchAsync needs a CUDA 12.8 driver");
  return stream != nullptr && count == 1 && !is_fault_injected("batch copy")
             ? cudaMemcpyAsync(*to, *from, *bytes, cudaMemcpyDefault, stream)
             : cudaErrorInvalidValue;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return give(least, *greatest = 0);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give(stream, new CUstream_st);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream != nullptr) stream->worker.wait_for(~uint64_t{0});
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, new CUevent_st);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto reached = std::make_shared<std::promise<void>>();
  event->done = reached->get_future();
  return later(stream, [reached] { reached->set_value(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return event->done.valid() ? later(stream, [done = event->done] { done.wait(); }) : cudaSuccess;
}

// NOLINTEND(readability-*, *-owning-memory, *-no-int-to-ptr, *-vararg, *-array-to-pointer-decay)
