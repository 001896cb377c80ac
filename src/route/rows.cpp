#include "trimtab/rows.hpp"

#include <vector>

#include "lanes/cpu_lanes.hpp"
#include "route/row_jobs.hpp"
#include "support/errors.hpp"

namespace trimtab {
namespace {

template <RowOp kOp>
void run(const RowJob& job) {
  for (const int32_t row : std::span(job.rows, job.tokens.count * job.top_k)) {
    check_range("rows: a row index", row, -1, job.routed.count + job.routed_tail.count - 1);
  }
  with_scalar(job.scalar, [&]<class T>(T) {
    std::vector<Term<T>> scratch(count_terms(job));
    with_cpu_lanes([job, terms = scratch.data()](auto lanes) {
      for (int64_t token = 0; token < job.tokens.count; ++token)
        TokenJob<T, CpuLanes>(lanes, job, token, 0, job.shape.width, terms).template run<kOp>();
    });
  });
}

}  // namespace

void scatter_rows(ConstRows tokens, const RowMap& map, Rows routed) {
  run<RowOp::kScatter>(make_row_job(tokens, map, routed));
}

void combine_rows(ConstRows routed, const RowMap& map, Rows tokens, ConstRows routed_tail) {
  run<RowOp::kCombine>(make_row_job(tokens, map, routed, routed_tail));
}

void add_rows(ConstRows routed, const RowMap& map, Rows tokens) {
  run<RowOp::kAdd>(make_row_job(tokens, map, routed));
}

void dot_rows(ConstRows tokens, const RowMap& map, ConstRows routed, std::span<float> dots) {
  check_size("dot_rows: the output", dots.size(), map.rows.size());
  run<RowOp::kDot>(make_row_job(tokens, map, routed, {}, dots));
}

}  // namespace trimtab
