#include "trimtab/activation.hpp"

#include "lanes/cpu_lanes.hpp"
#include "route/activation_job.hpp"
#include "support/errors.hpp"

namespace trimtab {
namespace {

template <bool kIsBackward>
void run_job(const ActivationJob& job) {
  for (int64_t row = 0; job.row_routes != nullptr && row < job.row_count; ++row)
    check_range("activation: a route index", job.row_routes[row], -1, job.route_count - 1);
  select_activation_row<kIsBackward>(job, [&]<class Row>(std::type_identity<Row>) {
    with_cpu_lanes([job](auto lanes) {
      for (int64_t row = 0; row < job.row_count; ++row) Row::run(lanes, job, row);
    });
  });
}

}  // namespace

void activate_rows(const Activation& activation, const ActivationInputs& inputs, Rows output) {
  run_job<false>(make_activation_job(activation, inputs, output));
}

void activate_rows_backward(const Activation& activation, const ActivationInputs& inputs,
                            Rows output, Rows grad_pre_activation, std::span<float> grad_weights) {
  run_job<true>(
      make_activation_job(activation, inputs, output, &grad_pre_activation, grad_weights));
}

}  // namespace trimtab
