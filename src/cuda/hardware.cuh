#pragma once

#include <cuda_pipeline_primitives.h>

#include <cstddef>
#include <cstdint>
#include <cuda/atomic>

#include "cuda/runtime.hpp"

// Everything that only nvcc understands. The tests swap this file for an emulation, and so run the
// kernels themselves on CPUs.

#define TRIMTAB_KERNEL(threads) __global__ __launch_bounds__(threads, 1) void
// Limits the registers so that `blocks` blocks fit on one SM.
#define TRIMTAB_KERNEL_WITH_OCCUPANCY(threads, blocks) \
  __global__ __launch_bounds__(threads, blocks) void
#define TRIMTAB_DEVICE __device__ __forceinline__
// An argument that is indexed or referred to in place, not copied to each thread's stack.
#define TRIMTAB_CONSTANT const __grid_constant__

namespace trimtab::cuda {

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& shape, const Arguments&... arguments) {
  kernel<<<shape.blocks, shape.threads, shape.shared_bytes, native(shape.stream)>>>(arguments...);
  check_cuda(cudaGetLastError(), "kernel launch");
}

inline constexpr unsigned kAllLanes = ~0U;

TRIMTAB_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TRIMTAB_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

TRIMTAB_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte memory[];
  return memory;
}

// Each returns the previous value.
struct Atomics {
  TRIMTAB_DEVICE static int32_t atomic_add(int32_t* address, int32_t value) {
    return atomicAdd(address, value);
  }
  TRIMTAB_DEVICE static int32_t atomic_max(int32_t* address, int32_t value) {
    return atomicMax(address, value);
  }
  TRIMTAB_DEVICE static int32_t atomic_min_unsigned(int32_t* address, int32_t value) {
    return static_cast<int32_t>(
        atomicMin(reinterpret_cast<unsigned*>(address), static_cast<unsigned>(value)));
  }
};

struct Block : Atomics {
  TRIMTAB_DEVICE static int index() { return static_cast<int>(threadIdx.x); }
  TRIMTAB_DEVICE static int size() { return static_cast<int>(blockDim.x); }
  TRIMTAB_DEVICE static void sync() { __syncthreads(); }
  TRIMTAB_DEVICE static bool all(bool value) { return __syncthreads_and(value) != 0; }
};

struct Warp : Atomics {
  TRIMTAB_DEVICE static int index() { return static_cast<int>(threadIdx.x % 32); }
  static constexpr int size() { return 32; }
  TRIMTAB_DEVICE static void sync() { __syncwarp(); }
  TRIMTAB_DEVICE static bool all(bool value) {
    __syncwarp();
    return __all_sync(kAllLanes, value) != 0;
  }
  TRIMTAB_DEVICE static int32_t max(int32_t value) { return __reduce_max_sync(kAllLanes, value); }
  TRIMTAB_DEVICE static int32_t sum(int32_t value) { return __reduce_add_sync(kAllLanes, value); }
  TRIMTAB_DEVICE static uint32_t ballot(bool value) { return __ballot_sync(kAllLanes, value); }
  TRIMTAB_DEVICE static uint32_t match(int value) { return __match_any_sync(kAllLanes, value); }
  // One predicated instruction, where the compiler might branch.
  TRIMTAB_DEVICE static void store_shared_if(bool condition, int32_t* address, int32_t value) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.shared.s32 [%1], %2; }" ::"r"(
                     static_cast<int>(condition)),
                 "r"(static_cast<uint32_t>(__cvta_generic_to_shared(address))), "r"(value)
                 : "memory");
  }
  TRIMTAB_DEVICE static int popcount(uint32_t bits) { return __popc(bits); }
  template <class T>
  TRIMTAB_DEVICE static T shuffle(T value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }
};

// Starts a copy that is complete after this thread's next `wait_for_shared_copies`.
TRIMTAB_DEVICE void copy_to_shared(int32_t* shared, const int32_t* global) {
  __pipeline_memcpy_async(shared, global, sizeof(int32_t));
}
TRIMTAB_DEVICE void wait_for_shared_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// Flags that other GPUs and the host read and write.

TRIMTAB_DEVICE uint64_t load_acquire(uint64_t* flag) {
  return ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_system>(*flag).load(
      ::cuda::memory_order_acquire);
}
TRIMTAB_DEVICE void store_release(uint64_t* flag, uint64_t value) {
  ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_system>(*flag).store(
      value, ::cuda::memory_order_release);
}
TRIMTAB_DEVICE void pause() { __nanosleep(100); }
TRIMTAB_DEVICE uint64_t nanoseconds() {
  uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// TMA's bulk copies, each issued by one thread. Addresses and sizes are multiples of 16 bytes.
namespace bulk {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kAvailable = true;
#else
inline constexpr bool kAvailable = false;
#endif

TRIMTAB_DEVICE uint32_t in_shared(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Orders bulk copies with ordinary accesses, in both directions.
TRIMTAB_DEVICE void fence() { asm volatile("fence.proxy.async;" ::: "memory"); }

TRIMTAB_DEVICE void init(uint64_t* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(in_shared(barrier)) : "memory");
}

TRIMTAB_DEVICE void load(std::byte* shared, const std::byte* global, uint32_t bytes,
                         uint64_t* barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(in_shared(barrier)),
               "r"(bytes)
               : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(in_shared(shared)),
      "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(in_shared(barrier))
      : "memory");
}

// `parity` is that of the number of loads that this barrier had seen before.
TRIMTAB_DEVICE void await_load(uint64_t* barrier, uint32_t parity) {
  for (uint32_t done = 0; done == 0;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(in_shared(barrier)), "r"(parity)
        : "memory");
  }
}

TRIMTAB_DEVICE void store(std::byte* global, const std::byte* shared, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(global)),
               "r"(in_shared(shared)), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Returns once all but the latest `kPending` stores have reached their destinations.
template <int kPending>
TRIMTAB_DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace bulk
}  // namespace trimtab::cuda
