#include "cuda/kernel.cuh"
#include "route/row_jobs.hpp"
#include "trimtab/cuda/rows.hpp"

namespace trimtab::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * Warp::size();
// Short enough that a launch has many waves of warps, and long enough to amortize a warp's set-up.
constexpr int kSegmentBytes = 2048;

// A warp takes one of the `segment_count` segments of one token.
template <class T, RowOp kOp>
TRIMTAB_KERNEL_WITH_OCCUPANCY(kThreads, 5)
row_kernel(TRIMTAB_CONSTANT RowJob job, uint32_t segment_count, int64_t segment_width,
           Alarm alarm) {
  const uint32_t warp =
      static_cast<uint32_t>(block_index()) * kWarps + Block::index() / Warp::size();
  const uint32_t token = warp / segment_count;
  if (token >= job.tokens.count) return;
  const int64_t column = (warp - token * segment_count) * segment_width;
  auto* terms = reinterpret_cast<Term<T>*>(shared_memory()) +
                Block::index() / Warp::size() * count_terms(job);
  const TokenJob<T, WarpLanes> part({}, job, token, column,
                                    lesser(segment_width, job.shape.width - column), terms);
  if (kOp == RowOp::kCombine && was_raised_before_launch(alarm)) {
    part.fill_token_with_nan();
  } else {
    part.template run<kOp>();
  }
}

template <RowOp kOp>
void launch_job(const RowJob& job, Stream stream, const Alarm& alarm = {}) {
  if (job.tokens.count == 0) return;
  const int64_t row_width = greater<int64_t>(job.shape.width, 1);
  // A dot product needs its whole row in one warp.
  const int64_t segment_width =
      kOp == RowOp::kDot ? row_width : kSegmentBytes / size_of(job.scalar);
  const int64_t segment_count = ceil_div(row_width, segment_width);
  const int64_t warp_count = job.tokens.count * segment_count;
  check_range("rows: the number of row segments", warp_count, 1, INT32_MAX);
  const auto kernel =
      job.scalar == Scalar::kFloat32 ? row_kernel<float, kOp> : row_kernel<BFloat16, kOp>;
  const std::size_t shared_bytes = sizeof(Term<float>) * kWarps * count_terms(job);
  reserve_shared_memory(kernel, shared_bytes);
  launch(kernel,
         {static_cast<int>(ceil_div<int64_t>(warp_count, kWarps)), kThreads, shared_bytes, stream},
         job, static_cast<uint32_t>(segment_count), segment_width, alarm);
}

struct GroupCopyJob {
  const std::byte* source;
  std::byte* output;
  const int32_t* ends;
  RowShape shape;  // of a group, in bytes
  int blocks_per_group;
  Alarm alarm;
};

constexpr int kGroupCopyThreads = 256;

// The threads of one group's blocks.
struct GroupThreads {
  int blocks_per_group;

  TRIMTAB_DEVICE int index() const {
    return block_index() % blocks_per_group * kGroupCopyThreads + Block::index();
  }
  TRIMTAB_DEVICE int size() const { return blocks_per_group * kGroupCopyThreads; }
};

TRIMTAB_KERNEL(kGroupCopyThreads) copy_groups_kernel(TRIMTAB_CONSTANT GroupCopyJob job) {
  const int group = block_index() / job.blocks_per_group;
  const ThreadLanes<GroupThreads> lanes{{job.blocks_per_group}};
  std::byte* output = job.output + group * job.shape.width;
  const bool has_error = was_raised_before_launch(job.alarm);
  if (has_error || job.ends[group] == (group > 0 ? job.ends[group - 1] : 0)) {
    fill_bytes(lanes, job.shape, has_error ? kNanByte : std::byte{0}, output);
  } else if (job.source != job.output) {
    copy_bytes(lanes, job.shape, job.source + group * job.shape.width, output);
  }
}

}  // namespace

void scatter_rows(ConstRows tokens, const RowMap& map, Rows routed, Stream stream) {
  launch_job<RowOp::kScatter>(make_row_job(tokens, map, routed), stream);
}

void combine_rows(ConstRows routed, const RowMap& map, Rows tokens, Stream stream,
                  ConstRows routed_tail, const Alarm& alarm) {
  launch_job<RowOp::kCombine>(make_row_job(tokens, map, routed, routed_tail), stream, alarm);
}

void add_rows(ConstRows routed, const RowMap& map, Rows tokens, Stream stream) {
  launch_job<RowOp::kAdd>(make_row_job(tokens, map, routed), stream);
}

void dot_rows(ConstRows tokens, const RowMap& map, ConstRows routed, std::span<float> dots,
              Stream stream) {
  check_size("dot_rows: the output", dots.size(), map.rows.size());
  launch_job<RowOp::kDot>(make_row_job(tokens, map, routed, {}, dots), stream);
}

void copy_nonempty_groups(std::span<const std::byte> source, std::span<const int32_t> ends,
                          std::span<std::byte> output, Stream stream, const Alarm& alarm) {
  if (ends.empty()) return;
  const int64_t group_bytes = std::ssize(source) / std::ssize(ends);
  check_size("copy_nonempty_groups: source", source.size(), group_bytes * ends.size());
  check_size("copy_nonempty_groups: output", output.size(), source.size());
  // In place there is usually nothing to do, so a small launch matters more than a fast fill.
  const int64_t max_blocks = source.data() == output.data() ? 8 : 512;
  const auto blocks_per_group =
      static_cast<int>(lesser(max_blocks, 1 + group_bytes / (kGroupCopyThreads * 128)));
  const bool aligned = aligned_to_packs(reinterpret_cast<uintptr_t>(source.data()) |
                                        reinterpret_cast<uintptr_t>(output.data()) | group_bytes);
  launch(copy_groups_kernel,
         {blocks_per_group * static_cast<int>(ends.size()), kGroupCopyThreads, 0, stream},
         GroupCopyJob{source.data(),
                      output.data(),
                      ends.data(),
                      {group_bytes, aligned},
                      blocks_per_group,
                      alarm});
}

}  // namespace trimtab::cuda
