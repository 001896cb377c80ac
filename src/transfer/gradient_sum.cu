#include "transfer/gradient_sum.hpp"

#include "cuda/kernel.cuh"
#include "transfer/protocol.hpp"

namespace trimtab::cuda {
namespace {

constexpr int kThreads = 256;

TRIMTAB_KERNEL(kThreads) sum_kernel(TRIMTAB_CONSTANT SumJob job) {
  if (!Block::all(Block::index() > 0 || !is_raised(job.alarm))) {
    fill_nan(GridLanes{}, job.target, job.bytes);
    return;
  }
  add_in_order(GridLanes{}, job.scalar, job.target, job.bytes, job.aligned, job.count,
               [&](int k) { return job.sources[k]; });
}

}  // namespace

void launch_sum(const SumJob& job, int sms, Stream stream) {
  launch(sum_kernel, {sms, kThreads, 0, stream}, job);
}

}  // namespace trimtab::cuda
