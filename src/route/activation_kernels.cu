#include "cuda/kernel.cuh"
#include "route/activation_job.hpp"
#include "trimtab/cuda/rows.hpp"

namespace trimtab::cuda {
namespace {

constexpr int kWarps = 4;

// A warp takes a row, so that the gradient of its weight needs no atomics.
template <class Row>
TRIMTAB_KERNEL_WITH_OCCUPANCY(kWarps * 32, 6)
activation_kernel(TRIMTAB_CONSTANT ActivationJob job) {
  const int64_t row = int64_t{block_index()} * kWarps + Block::index() / Warp::size();
  if (row < job.row_count) Row::run(WarpLanes{}, job, row);
}

template <bool kIsBackward>
void launch_job(const ActivationJob& job, Stream stream) {
  if (job.row_count == 0) return;
  const Launch shape{static_cast<int>(ceil_div<int64_t>(job.row_count, kWarps)),
                     kWarps * Warp::size(), 0, stream};
  select_activation_row<kIsBackward>(
      job, [&]<class Row>(std::type_identity<Row>) { launch(activation_kernel<Row>, shape, job); });
}

}  // namespace

void activate_rows(const Activation& activation, const ActivationInputs& inputs, Rows output,
                   Stream stream) {
  launch_job<false>(make_activation_job(activation, inputs, output), stream);
}

void activate_rows_backward(const Activation& activation, const ActivationInputs& inputs,
                            Rows output, Rows grad_pre_activation, std::span<float> grad_weights,
                            Stream stream) {
  launch_job<true>(
      make_activation_job(activation, inputs, output, &grad_pre_activation, grad_weights), stream);
}

}  // namespace trimtab::cuda
