#include <algorithm>
#include <vector>

#include "cuda/kernel.cuh"
#include "plan/stages.hpp"
#include "route/reroute.hpp"
#include "route/row_math.hpp"
#include "transfer/report_header.hpp"
#include "trimtab/cuda/routes.hpp"

namespace trimtab::cuda {
namespace {

// The first threads sum the load while the others copy the placement.
constexpr int kSumThreads = 384;
constexpr int kThreads = kSumThreads + 128;
constexpr int kMaxRowGroups = 16;
// While one warp makes the moves and another validates, the rest accumulate the load.
constexpr int kSpillWarp = 0;
constexpr int kValidationWarp = 1;
constexpr int kFirstAccumulationThread = 2 * Warp::size();

using CountPack = Pack<uint32_t, 4>;

// How the threads divide a load: a thread sums four columns over every `groups`-th row.
struct SumShape {
  int packs;
  int groups;

  explicit SumShape(const Topology& topology)
      : packs(ceil_div(topology.experts(), CountPack::kSize)),
        groups(std::clamp(kSumThreads / packs, 1, kMaxRowGroups)) {}

  constexpr int get_width() const { return packs * CountPack::kSize; }
};

struct PlanJob {
  Topology topology;
  SumShape sum_shape;
  Policy policy;
  Prices prices;
  int rank;
  const int32_t* home_words;
  const int32_t* reports;
  int32_t* plan;
  int32_t* route_table;
  int32_t* ring;
  int ring_steps;
  Alarm alarm;
  bool raises_invalid_load;
};

// Fills `partial_sums` [groups, width]. Returns whether this thread's values and sums were valid.
TRIMTAB_DEVICE bool sum_row_groups(const SumShape& shape, const Load<int32_t>& load,
                                   uint32_t* partial_sums) {
  constexpr int kLoadsInFlight = 12;
  const auto* counts = reinterpret_cast<const uint32_t*>(load.counts);
  uint32_t bits = 0;
  for (int item = Block::index(); item < shape.groups * shape.packs; item += kSumThreads) {
    const int group = item / shape.packs;
    const int column = (item - group * shape.packs) * CountPack::kSize;
    CountPack sums{};
    for (int first = group; first < load.ranks; first += kLoadsInFlight * shape.groups) {
      CountPack rows[kLoadsInFlight]{};
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int row = first + i * shape.groups;
        if (row < load.ranks)
          rows[i] = CountPack::load(counts + row * static_cast<int>(load.row_stride) + column, 0);
      }
      for (CountPack& row : rows) {
        for (int i = 0; i < CountPack::kSize; ++i) {
          sums[i] += row[i];
          bits |= row[i] | sums[i];
        }
      }
    }
    reinterpret_cast<CountPack*>(partial_sums)[item] = sums;
  }
  return bits >> 31U == 0;
}

// Fills `draft.totals` and the placement without replicas. Returns whether the totals are valid.
TRIMTAB_DEVICE bool initialize_plan(const PlanJob& job, const Load<int32_t>& load,
                                    const PlanDraft& draft, uint32_t* partial_sums) {
  bool is_valid = true;
  if (Block::index() < kSumThreads) {
    is_valid = sum_row_groups(job.sum_shape, load, partial_sums);
  } else {
    place_on_owners(ThreadLanes<ThreadsFrom<kSumThreads>>{}, job.home_words, draft);
  }
  BlockLanes{}.for_each(job.topology.experts(), [&](int expert) {
    uint64_t total = 0;
    for (int group = 0; group < job.sum_shape.groups; ++group)
      total += partial_sums[group * job.sum_shape.get_width() + expert];
    is_valid &= total <= kMaxRoutes;
    draft.totals[expert] = static_cast<int32_t>(total);
  });
  assign_all_tokens(ThreadLanes<ThreadsFrom<0>>{}, draft);
  return Block::all(is_valid);
}

template <class Ranks>
TRIMTAB_DEVICE void add_replicas(const PlanJob& job, const PlanDraft& draft, std::byte* scratch) {
  const int64_t token_count = all_routes(WarpLanes{}, draft);
  if (job.policy == Policy::kSpill && token_count <= kMaxRoutes)
    spill<Ranks>(WarpLanes{}, draft, token_count, job.prices, scratch);
}

// For one warp. Returns whether the reports can be planned, and if so adds them to the history.
TRIMTAB_DEVICE bool validate_reports(const PlanJob& job, const PlanDraft& draft,
                                     bool has_valid_totals) {
  Fault fault = first_fault(WarpLanes{}, job.topology, job.reports);
  if (!fault && (!has_valid_totals || all_routes(WarpLanes{}, draft) > kMaxRoutes))
    fault = {.kind = Fault::Kind::kTooManyRoutes};
  if (Warp::index() == 0 && fault && job.raises_invalid_load) raise(job.alarm, fault, false);
  if (!Warp::all(!fault && (Warp::index() > 0 || !is_raised(job.alarm)))) return false;
  if (job.ring_steps > 0) remember_totals(WarpLanes{}, draft, job.ring, job.ring_steps);
  return true;
}

// Shared memory holds scratch space, first for the partial sums and then for `spill`; the totals;
// and the plan's tables.
constexpr int count_scratch_words(const Topology& topology, const SumShape& shape) {
  return greater(shape.groups * shape.get_width(),
                 static_cast<int>(get_spill_scratch_bytes(topology) / sizeof(int32_t)));
}

template <class Ranks>
TRIMTAB_KERNEL(kThreads)
plan_kernel(TRIMTAB_CONSTANT PlanJob job) {
  const Topology& topology = job.topology;
  const int table_words = PlanDraft::table_words(topology);
  auto* partial_sums = reinterpret_cast<uint32_t*>(shared_words());
  int32_t* totals = shared_words() + count_scratch_words(topology, job.sum_shape);
  int32_t* tables = totals + topology.experts();
  PlanDraft draft(topology, job.plan, tables);
  draft.totals = totals;

  const Load<int32_t> load = load_in(topology, job.reports);
  bool is_valid = initialize_plan(job, load, draft, partial_sums);
  const int warp = get_warp_index();
  if (warp == kSpillWarp) {
    // The vote tells the compiler that the warp does not diverge here.
    if (Warp::all(is_valid)) add_replicas<Ranks>(job, draft, shared_memory());
  } else if (warp == kValidationWarp) {
    is_valid = validate_reports(job, draft, is_valid);
  } else {
    accumulate_load(ThreadLanes<ThreadsFrom<kFirstAccumulationThread>>{}, load, draft);
  }

  // After a fault the plan is that of an empty load, which keeps later kernels in bounds.
  if (!Block::all(is_valid)) {
    BlockLanes{}.for_each(PlanDraft::load_words(topology), [&](int i) { job.plan[i] = 0; });
    BlockLanes{}.for_each(topology.experts(), [&](int expert) { totals[expert] = 0; });
    place_on_owners(BlockLanes{}, job.home_words, draft);
    assign_all_tokens(BlockLanes{}, draft);
  }
  link_holders(BlockLanes{}, draft);
  const ThreadLanes<ThreadsFrom<0>> lanes{};
  build_route_table(lanes, PlanView(topology, job.plan, tables), job.rank,
                    RouteTable(topology, job.route_table));
  int32_t* stored = job.plan + PlanDraft::load_words(topology);
  lanes.for_each(table_words, [&](int i) { stored[i] = tables[i]; });
}

TRIMTAB_KERNEL(kThreads)
split_kernel(PlanView plan, int rank, RouteTable table, int32_t* ring, int ring_steps) {
  build_route_table(BlockLanes{}, plan, rank, table);
  if (ring_steps > 0) remember_totals(BlockLanes{}, plan, ring, ring_steps);
}

// A domain's state stays in registers if it fits.
auto select_plan_kernel(const Topology& topology) {
  const int ranks_per_lane = ceil_div(topology.domain_size(), Warp::size());
  if (topology.home_slots() > Warp::size() || ranks_per_lane > 3)
    return plan_kernel<MemoryItems<WarpLanes, int32_t>>;
  if (ranks_per_lane == 3) return plan_kernel<RegisterItems<WarpLanes, 3>>;
  if (ranks_per_lane == 2) return plan_kernel<RegisterItems<WarpLanes, 2>>;
  return plan_kernel<RegisterItems<WarpLanes, 1>>;
}

int count_ring_steps(const Topology& topology, std::span<const int32_t> ring) {
  return ring.empty() ? 0 : steps_in_ring(topology, ring.size());
}

}  // namespace

void Routes::plan(const Planner& planner, std::span<const int32_t> home_words,
                  std::span<const int32_t> reports, std::span<int32_t> ring, Stream stream,
                  InvalidLoad on_invalid_load) const {
  if (planner.topology() != topology_) refuse("plan: the planner has another topology");
  if (!plans_on_device(planner.policy()))
    refuse("the ", name_of(planner.policy()), " policy cannot be planned on a GPU");
  check_size("plan: home_words", home_words.size(),
             topology_.physical_slots() + topology_.experts());
  check_size("plan: reports", reports.size(),
             static_cast<std::size_t>(topology_.ranks()) * report_words(topology_));
  if (!aligned_to_packs(reinterpret_cast<uintptr_t>(reports.data())))
    refuse("plan: reports at ", reports.data(), " is not aligned to 16 bytes");
  const SumShape sum_shape(topology_);
  const std::size_t shared_bytes =
      sizeof(int32_t) * (count_scratch_words(topology_, sum_shape) + topology_.experts() +
                         PlanDraft::table_words(topology_));
  const auto kernel = select_plan_kernel(topology_);
  reserve_shared_memory(kernel, shared_bytes);
  launch(kernel, {1, kThreads, shared_bytes, stream},
         PlanJob{.topology = topology_,
                 .sum_shape = sum_shape,
                 .policy = planner.policy(),
                 .prices = planner.prices(),
                 .rank = rank_,
                 .home_words = home_words.data(),
                 .reports = reports.data(),
                 .plan = workspace_,
                 .route_table = route_table(),
                 .ring = ring.data(),
                 .ring_steps = count_ring_steps(topology_, ring),
                 .alarm = alarm_,
                 .raises_invalid_load = on_invalid_load == InvalidLoad::kRaiseAlarm});
}

void Routes::upload(const Plan& plan, Stream stream, std::span<int32_t> ring) const {
  if (plan.topology() != topology_) refuse("upload: the plan was made for another topology");
  // From pageable memory, this returns only once it has read its source.
  check_cuda(cudaMemcpyAsync(workspace_, plan.words().data(), plan.words().size_bytes(),
                             cudaMemcpyHostToDevice, native(stream)),
             "cudaMemcpyAsync");
  launch(split_kernel, {1, kThreads, 0, stream}, PlanView(topology_, workspace_), rank_,
         RouteTable(topology_, route_table()), ring.data(), count_ring_steps(topology_, ring));
}

Plan Routes::download(Stream stream) const {
  if (is_capturing(stream))
    refuse(
        "a plan cannot come to the host while a CUDA graph is captured; Experts needs a capacity, "
        "bfloat16 and sm_90 or sm_100 for that");
  std::vector<int32_t> words(Plan::word_count(topology_));
  check_cuda(cudaMemcpyAsync(words.data(), workspace_, words.size() * sizeof(int32_t),
                             cudaMemcpyDeviceToHost, native(stream)),
             "cudaMemcpyAsync");
  check_cuda(cudaStreamSynchronize(native(stream)), "cudaStreamSynchronize");
  return {topology_, words};
}

std::size_t Routes::slot_tokens_offset(const Topology& topology) {
  return PlanView::load_words(topology) + topology.physical_slots();
}

}  // namespace trimtab::cuda
