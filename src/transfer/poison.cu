#include "transfer/poison.hpp"

#include "cuda/kernel.cuh"
#include "route/row_math.hpp"

namespace trimtab::cuda {
namespace {

// It nearly always has nothing to do, so a small launch matters more than a fast fill.
constexpr int kBlocks = 4;
constexpr int kThreads = 128;

TRIMTAB_KERNEL(kThreads) poison_kernel(Alarm alarm, std::byte* buffer, std::size_t bytes) {
  if (Block::all(Block::index() > 0 || !is_raised(alarm))) return;
  fill_nan(GridLanes{}, buffer, bytes);
}

}  // namespace

void poison_if_raised(const Alarm& alarm, std::span<std::byte> buffer, Stream stream) {
  launch(poison_kernel, {kBlocks, kThreads, 0, stream}, alarm, buffer.data(), buffer.size());
}

}  // namespace trimtab::cuda
