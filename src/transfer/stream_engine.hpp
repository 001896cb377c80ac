#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

#include "cuda/runtime.hpp"
#include "transfer/gradient_sum.hpp"
#include "transfer/protocol.hpp"

namespace trimtab::cuda {

// Enqueues the protocol on a stream: flags by stream memory operations, weights by copy engines.
class StreamEngine {
 public:
  StreamEngine(const Peers& peers, cudaStream_t stream, int sms)
      : peers_(&peers), stream_(stream), sms_(sms) {
    // Loads the kernel now, not behind a stream that waits.
    launch_sum({}, 1, stream);
    probe_peer_copies();
  }

  // Never gives up by itself; the watchdog ends it by writing the flag. A peer at another step must
  // hold the stream up too, or results could be out before the watchdog has seen it.
  bool wait(const Expectation& expected) const {
    const bool exact = expected.exactly != 0;
    check_driver(wait_value_(stream_, reinterpret_cast<CUdeviceptr>(expected.flag),
                             exact ? expected.exactly : expected.at_least,
                             exact ? CU_STREAM_WAIT_VALUE_EQ : CU_STREAM_WAIT_VALUE_GEQ),
                 "cuStreamWaitValue64");
    return true;
  }

  // By default the write follows a system-wide fence of the stream's earlier writes.
  void signal(uint64_t* flag, uint64_t value) const {
    check_driver(write_value_(stream_, reinterpret_cast<CUdeviceptr>(flag), value,
                              CU_STREAM_WRITE_VALUE_DEFAULT),
                 "cuStreamWriteValue64");
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (uses_batch_copies_) {
      check_cuda(copy_as_batch(to, from, bytes), "cudaMemcpyBatchAsync");
    } else {
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "cudaMemcpyAsync");
    }
  }

  void add(const GradientSum& sum) const {
    const WindowLayout& layout = peers_->layout;
    SumJob job{.target = sum.home + sum.offset,
               .bytes = sum.bytes,
               .scalar = layout.gradient_type(sum.part),
               .aligned = sum.aligned(layout),
               .count = sum.count,
               .alarm = {.flag = peers_->flag(peers_->rank, WindowLayout::abort_flag())}};
    for (int k = 0; k < sum.count; ++k) job.sources.at(k) = sum.source(*peers_, k);
    launch_sum(job, sms_, stream_);
  }

 private:
  using ValueOperation = CUresult (*)(CUstream, CUdeviceptr, cuuint64_t, unsigned);

  static bool has_batch_copies() {
    constexpr int kFirstVersion = 12080;
    int version = 0;
    check_cuda(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
    return version >= kFirstVersion;
  }

  // No copy call promises to stay off the SMs. This is the only one that can be asked to, and the
  // one that NCCL's copy-engine collectives use.
  cudaError_t copy_as_batch(void* to, const void* from, std::size_t bytes) const {
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
    std::size_t first = 0;
#if CUDART_VERSION >= 13000
    return cudaMemcpyBatchAsync(&to, &from, &bytes, 1, &attributes, &first, 1, stream_);
#else
    std::size_t failed = 0;
    return cudaMemcpyBatchAsync(&to, const_cast<void**>(&from), &bytes, 1, &attributes, &first, 1,
                                &failed, stream_);
#endif
  }

  // Copies to every peer once, so that a copy that cannot work fails at set-up and not in a step.
  // The flags that the protocol uses are in host memory, so those in the GPU windows are free.
  void probe_peer_copies() {
    const WindowLayout& layout = peers_->layout;
    const RankRange domain = layout.topology().domain_of(peers_->rank);
    const std::byte* from = peers_->window(peers_->rank) + WindowLayout::finished_flag();
    for (int peer = domain.begin; peer < domain.end; ++peer) {
      std::byte* to = peers_->window(peer) + layout.reported_flag(peers_->rank);
      if (uses_batch_copies_ && copy_as_batch(to, from, sizeof(uint64_t)) == cudaSuccess) continue;
      cudaGetLastError();
      uses_batch_copies_ = false;
      copy(to, from, sizeof(uint64_t));
    }
    check_cuda(cudaStreamSynchronize(stream_), "a test copy to the peers' GPU memory");
  }

  // Found at run time, so that the library loads on a machine with no driver.
  static ValueOperation from_driver(const char* name) {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
               name);
    if (function == nullptr) refuse<std::runtime_error>("the CUDA driver has no ", name);
    return reinterpret_cast<ValueOperation>(function);
  }

  static void check_driver(CUresult status, const char* call) {
    if (status != CUDA_SUCCESS) refuse<std::runtime_error>(call, ": CUDA driver error ", status);
  }

  const Peers* peers_;
  cudaStream_t stream_;
  int sms_;
  bool uses_batch_copies_ = has_batch_copies();
  ValueOperation wait_value_ = from_driver("cuStreamWaitValue64");
  ValueOperation write_value_ = from_driver("cuStreamWriteValue64");
};

}  // namespace trimtab::cuda
