#include "cuda/kernel.cuh"
#include "route/bin_sort.hpp"
#include "route/buffer_layout.hpp"
#include "route/id_chunks.cuh"
#include "trimtab/cuda/routes.hpp"

namespace trimtab::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kOrderBlocks = 64;

template <class Keys>
TRIMTAB_KERNEL(kChunkThreads)
count_keys_kernel(TRIMTAB_CONSTANT Keys keys, IdChunks chunks, int32_t* stored_keys) {
  count_chunk(chunks, [&](Interval own, int32_t* counters) {
    count_keys(WarpLanes{}, keys, own.begin, own.end, stored_keys, counters);
  });
}

TRIMTAB_KERNEL(kChunkThreads) scan_kernel(IdChunks chunks) {
  scan_and_store(chunks, chunks.get_totals(), chunks.bin_count);
}

struct Capacity {
  int rows;
  int rank;
  Alarm alarm;

  // For the first warp.
  TRIMTAB_DEVICE void check(int32_t needed) const {
    if (rows == 0 || needed <= rows || Warp::index() != 0) return;
    raise(alarm,
          {.kind = Fault::Kind::kOverCapacity,
           .rank = static_cast<int16_t>(rank),
           .value = needed,
           .expected = rows},
          true);
  }
};

struct SortJob {
  IdChunks chunks;
  BinGroups groups;
  SortOutput output;
  Capacity capacity;
  // If set, the capacity limits the routes in this [ranks, slots] table, not the sorted rows.
  const int32_t* split;
  Topology topology;
};

// `job.output.rows` holds the keys. Shared memory holds the block's starts and the warps' counters.
TRIMTAB_KERNEL(kChunkThreads) sort_kernel(TRIMTAB_CONSTANT SortJob job) {
  const IdChunks& chunks = job.chunks;
  int32_t* starts = shared_words();
  if (in_first_warp()) {
    const int32_t largest = job.groups.lay_out(WarpLanes{}, chunks.get_totals(), starts);
    if (block_index() == 0) {
      job.groups.write_ends(WarpLanes{}, chunks.get_totals(), starts, job.output.ends);
      const bool limits_split = job.split != nullptr && job.capacity.rows > 0;
      job.capacity.check(limits_split ? most_rows_of_a_rank(WarpLanes{}, job.topology, job.split)
                                      : largest);
    }
    WarpLanes{}.for_each(chunks.bin_count,
                         [&](int bin) { starts[bin] += chunks.get_counts(block_index())[bin]; });
  }
  const Interval own = chunks.get_warp_interval();
  const auto get_key = [&](int i) { return job.output.rows[own.begin + i]; };
  int32_t* next_row =
      find_warp_starts(chunks, get_key, own.size(), starts, starts + chunks.bin_count);
  assign_rows(WarpLanes{}, job.groups, own.begin, own.end, next_row, job.output);
}

template <class Keys>
void sort_into_bins(const Keys& keys, const SortJob& job, Stream stream) {
  const IdChunks& chunks = job.chunks;
  launch(count_keys_kernel<Keys>, chunks.get_launch(chunks.bin_count + 1, stream), keys, chunks,
         job.output.rows);
  launch(scan_kernel, get_scan_launch(chunks.bin_count, 0, stream), chunks);
  launch(sort_kernel, chunks.get_launch((chunks.warp_count + 1) * chunks.bin_count, stream), job);
}

IdChunks split_into_chunks(const Topology& topology, std::size_t id_count, const BinGroups& groups,
                           std::span<int32_t> scratch) {
  check_range("sort: the number of ids", static_cast<int64_t>(id_count), 0, kMaxRoutes);
  check_range("sort: the number of bins", groups.bin_count, 1, topology.physical_slots());
  check_size("sort: scratch", scratch.size(),
             Routes::sort_words(topology, static_cast<int>(id_count)));
  return {static_cast<int>(id_count), groups.bin_count, scratch.data()};
}

// Each block lays out all cells for itself, which is cheaper than a second launch, and fills some.
TRIMTAB_KERNEL(kThreads)
order_kernel(PlanView plan, Capacity capacity, int32_t* order, int64_t size) {
  const int cells = plan.topology.physical_slots();
  split_arrivals(BlockLanes{}, plan, capacity.rank, shared_words());
  const ArrivalOrder layout(plan.topology, shared_words(), capacity.rows, shared_words() + cells);
  if (in_first_warp()) {
    const int32_t needed = layout.lay_out(WarpLanes{});
    if (block_index() == 0) capacity.check(needed);
  }
  Block::sync();
  for (int cell = block_index(); cell < cells; cell += block_count())
    layout.fill(BlockLanes{}, cell, order, size);
}

}  // namespace

std::size_t Routes::sort_words(const Topology& topology, int id_count) {
  return IdChunks::count_words(id_count, topology.physical_slots());
}

template <Index Id>
void Routes::sort(std::span<const Id> physical, std::span<int32_t> rows, int capacity,
                  std::span<int32_t> scratch, Stream stream) const {
  check_size("sort: the output", rows.size(), physical.size());
  const BinGroups groups = BinGroups::by_rank(topology_, capacity);
  sort_into_bins(SlotKeys<Id>{physical.data(), 0, groups.bin_count},
                 {split_into_chunks(topology_, physical.size(), groups, scratch),
                  groups,
                  SortOutput({.rows = rows}),
                  {capacity, rank_, alarm_},
                  nullptr,
                  topology_},
                 stream);
}

template <Index Id>
void Routes::sort_by_rank(std::span<const Id> physical, int top_k, int capacity,
                          const SortedRoutes& out, std::span<int32_t> scratch,
                          Stream stream) const {
  const BinGroups groups = check_sort_by_rank(topology_, physical.size(), top_k, capacity, out);
  sort_into_bins(RankKeys<Id>{physical.data(), top_k, topology_},
                 {split_into_chunks(topology_, physical.size(), groups, scratch),
                  groups,
                  SortOutput(out),
                  {capacity, rank_, alarm_},
                  route_table(),
                  topology_},
                 stream);
}

template <Index Id>
void Routes::sort_by_slot(std::span<const Id> ids, const SlotGroups& groups,
                          const SortedRoutes& out, std::span<int32_t> scratch,
                          Stream stream) const {
  const BinGroups bins = check_sort_by_slot(ids.size(), groups, out);
  if (!out.row_routes.empty()) {
    check_cuda(
        cudaMemsetAsync(out.row_routes.data(), 0xff, out.row_routes.size_bytes(), native(stream)),
        "cudaMemsetAsync");
  }
  sort_into_bins(SlotKeys<Id>{ids.data(), groups.first_id, groups.slot_count},
                 {split_into_chunks(topology_, ids.size(), bins, scratch),
                  bins,
                  SortOutput(out),
                  {groups.capacity, rank_, alarm_},
                  nullptr,
                  topology_},
                 stream);
}

void Routes::order_by_slot(std::span<int32_t> order, int capacity, Stream stream) const {
  if (capacity > 0) {
    check_size("order_by_slot: the output", order.size(),
               std::size_t{2} * topology_.ranks() * capacity);
    check_cuda(cudaMemsetAsync(order.data(), 0xff, order.size_bytes(), native(stream)),
               "cudaMemsetAsync");
  }
  const int cells = topology_.physical_slots();
  launch(order_kernel, {lesser(cells, kOrderBlocks), kThreads, 3 * sizeof(int32_t) * cells, stream},
         PlanView(topology_, workspace_), Capacity{capacity, rank_, alarm_}, order.data(),
         std::ssize(order));
}

template void Routes::sort(std::span<const int32_t>, std::span<int32_t>, int, std::span<int32_t>,
                           Stream) const;
template void Routes::sort_by_rank(std::span<const int32_t>, int, int, const SortedRoutes&,
                                   std::span<int32_t>, Stream) const;
template void Routes::sort_by_slot(std::span<const int32_t>, const SlotGroups&, const SortedRoutes&,
                                   std::span<int32_t>, Stream) const;
template void Routes::sort(std::span<const int64_t>, std::span<int32_t>, int, std::span<int32_t>,
                           Stream) const;
template void Routes::sort_by_rank(std::span<const int64_t>, int, int, const SortedRoutes&,
                                   std::span<int32_t>, Stream) const;
template void Routes::sort_by_slot(std::span<const int64_t>, const SlotGroups&, const SortedRoutes&,
                                   std::span<int32_t>, Stream) const;

}  // namespace trimtab::cuda
