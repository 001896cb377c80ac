#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "cuda/runtime.hpp"

namespace trimtab::cuda {

// A mover's own stream. It forks from and joins the caller's by events, which a graph can capture.
class SideStream {
 public:
  SideStream() {
    int least = 0;
    int greatest = 0;
    cudaStream_t stream = nullptr;
    check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest),
               "cudaDeviceGetStreamPriorityRange");
    check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest),
               "cudaStreamCreateWithPriority");
    stream_.reset(stream);
    forked_ = new_event();
    for (Event& event : done_) event = new_event();
  }

  cudaStream_t get() const { return stream_.get(); }

  // Runs enqueue(ticket) behind the work now in `after`.
  template <class Enqueue>
  uint64_t fork(Stream after, Enqueue enqueue) {
    check_cuda(cudaEventRecord(forked_.get(), native(after)), "cudaEventRecord");
    check_cuda(cudaStreamWaitEvent(get(), forked_.get(), 0), "cudaStreamWaitEvent");
    enqueue(++issued_);
    check_cuda(cudaEventRecord(done(issued_), get()), "cudaEventRecord");
    return issued_;
  }

  // Adds work to the latest ticket.
  template <class Enqueue>
  void extend(Enqueue enqueue) {
    enqueue();
    check_cuda(cudaEventRecord(done(issued_), get()), "cudaEventRecord");
  }

  // Joins each ticket once only: a capture may not wait for an event recorded outside it, nor the
  // reverse. An event that a later ticket has reused makes the wait longer, never shorter.
  void join(uint64_t ticket, Stream stream) {
    if (ticket <= joined_) return;
    check_cuda(cudaStreamWaitEvent(native(stream), done(ticket), 0), "cudaStreamWaitEvent");
    joined_ = ticket;
  }

 private:
  using Event = std::unique_ptr<CUevent_st, Release<cudaEventDestroy>>;

  static Event new_event() {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
               "cudaEventCreateWithFlags");
    return Event(event);
  }
  static void finish(cudaStream_t stream) {
    cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
  }
  cudaEvent_t done(uint64_t ticket) const { return done_.at(ticket % done_.size()).get(); }

  std::unique_ptr<CUstream_st, Release<finish>> stream_;
  Event forked_;
  std::array<Event, 8> done_;
  uint64_t issued_ = 0;
  uint64_t joined_ = 0;
};

}  // namespace trimtab::cuda
