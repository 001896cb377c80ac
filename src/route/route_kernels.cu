#include "cuda/kernel.cuh"
#include "route/bin_sort.hpp"
#include "route/id_chunks.cuh"
#include "route/reroute.hpp"
#include "route/routing_map.hpp"
#include "transfer/report_header.hpp"
#include "trimtab/cuda/routes.hpp"

namespace trimtab::cuda {
namespace {

template <class Id>
TRIMTAB_KERNEL(kChunkThreads)
count_ids_kernel(const Id* ids, IdChunks chunks) {
  int32_t* invalid_suffix = shared_words() + chunks.bin_count;
  count_chunk(chunks, [&](Interval own, int32_t* counters) {
    const int invalid = first_bad_id(WarpLanes{}, ids + own.begin, own.size(), chunks.bin_count);
    if (invalid < own.size() && Warp::index() == 0)
      Warp::atomic_max(invalid_suffix, chunks.id_count - own.begin - invalid);
    WarpLanes{}.histogram(own.size(), SlotKeys<Id>{ids + own.begin, 0, chunks.bin_count}, counters);
  });
  if (Block::index() == 0) chunks.get_invalid_suffixes()[block_index()] = *invalid_suffix;
}

// The last block writes the header.
template <class Id>
TRIMTAB_KERNEL(kChunkThreads)
report_kernel(const Id* ids, IdChunks chunks, Call call, int32_t* report, int count_words) {
  if (block_index() + 1 < block_count()) {
    scan_and_store(chunks, report + kReportHeaderWords, count_words);
    return;
  }
  if (!in_first_warp()) return;
  const int suffix = WarpLanes{}.max(
      chunks.chunk_count, [&](int chunk) { return chunks.get_invalid_suffixes()[chunk]; });
  if (Warp::index() == 0)
    write_header(call, suffix > 0 ? ids[chunks.id_count - suffix] : -1, report);
}

// Shared memory holds the route table, the block's starts, and the warps' counters.
template <class Id>
TRIMTAB_KERNEL(kChunkThreads)
reroute_kernel(const Id* ids, IdChunks chunks, Topology topology, const int32_t* stored_table,
               Id* physical) {
  const int table_words = RouteTable::words(topology);
  const Interval own = chunks.get_warp_interval();
  int32_t* starts = shared_words() + table_words;
  const ThreadLanes<ThreadsFrom<0>> lanes{};
  // The copies are asynchronous, so their latency overlaps that of the ids.
  lanes.for_each(table_words, [&](int i) { copy_to_shared(shared_words() + i, stored_table + i); });
  lanes.for_each(chunks.bin_count, [&](int bin) {
    copy_to_shared(starts + bin, chunks.get_counts(block_index()) + bin);
  });
  int32_t* seen = find_warp_starts(chunks, SlotKeys<Id>{ids + own.begin, 0, chunks.bin_count},
                                   own.size(), starts, starts + chunks.bin_count);
  reroute_ids(WarpLanes{}, chunks.bin_count, RouteTable(topology, shared_words()), ids + own.begin,
              own.size(), seen, physical + own.begin);
}

TRIMTAB_KERNEL(32)
map_kernel(const bool* routing_map, int64_t tokens, int experts, int top_k, int32_t* ids) {
  const int64_t token = Grid::index();
  if (token < tokens)
    list_experts(routing_map + token * experts, experts, top_k, ids + token * top_k);
}

}  // namespace

std::size_t Routes::workspace_words(const Topology& topology, int id_count) {
  return split_offset(topology) + RouteTable::words(topology) +
         IdChunks::count_words(id_count, topology.experts());
}

int32_t* Routes::run_counts() const { return route_table() + RouteTable::words(topology_); }

Routes::Routes(const Topology& topology, int rank, int id_count, std::span<int32_t> workspace,
               const Alarm& alarm)
    : topology_(topology),
      rank_(rank),
      id_count_(id_count),
      workspace_(workspace.data()),
      alarm_(alarm) {
  check_range("on a GPU, ranks * slots", topology.physical_slots(), 1, kMaxDeviceSlots);
  check_range("Routes: rank", rank, 0, topology.ranks() - 1);
  check_range("Routes: the number of ids", id_count, 0, kMaxRoutes);
  check_size("Routes: the workspace", workspace.size(), workspace_words(topology, id_count));
}

template <Index Id>
void Routes::write_report(const Call& call, std::span<const Id> ids, std::span<int32_t> report,
                          Stream stream) const {
  check_size("write_report: ids", ids.size(), id_count_);
  check_size("write_report: the output", report.size(), report_words(topology_));
  const IdChunks chunks{id_count_, topology_.experts(), run_counts()};
  const int count_words = report_words(topology_) - kReportHeaderWords;
  launch(count_ids_kernel<Id>, chunks.get_launch(chunks.bin_count + 1, stream), ids.data(), chunks);
  launch(report_kernel<Id>, get_scan_launch(count_words, 1, stream), ids.data(), chunks, call,
         report.data(), count_words);
}

template <Index Id>
void Routes::reroute(std::span<const Id> ids, std::span<Id> physical, Stream stream) const {
  check_size("reroute: ids", ids.size(), id_count_);
  check_size("reroute: the output", physical.size(), id_count_);
  const IdChunks chunks{id_count_, topology_.experts(), run_counts()};
  const Launch shape = chunks.get_launch(
      RouteTable::words(topology_) + (chunks.warp_count + 1) * chunks.bin_count, stream);
  reserve_shared_memory(reroute_kernel<Id>, shape.shared_bytes);
  launch(reroute_kernel<Id>, shape, ids.data(), chunks, topology_, route_table(), physical.data());
}

void ids_from_map(std::span<const bool> routing_map, int experts, int top_k, std::span<int32_t> ids,
                  Stream stream) {
  const int64_t tokens = tokens_in_map(routing_map, experts, top_k, ids);
  if (tokens == 0) return;
  launch(map_kernel, {static_cast<int>(ceil_div<int64_t>(tokens, 32)), 32, 0, stream},
         routing_map.data(), tokens, experts, top_k, ids.data());
}

template void Routes::write_report(const Call&, std::span<const int32_t>, std::span<int32_t>,
                                   Stream) const;
template void Routes::reroute(std::span<const int32_t>, std::span<int32_t>, Stream) const;
template void Routes::write_report(const Call&, std::span<const int64_t>, std::span<int32_t>,
                                   Stream) const;
template void Routes::reroute(std::span<const int64_t>, std::span<int64_t>, Stream) const;

}  // namespace trimtab::cuda
