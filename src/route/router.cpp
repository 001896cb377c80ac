#include <algorithm>
#include <numeric>
#include <string_view>

#include "lanes/cpu_lanes.hpp"
#include "route/buffer_layout.hpp"
#include "route/reroute.hpp"
#include "route/routing_map.hpp"
#include "support/errors.hpp"
#include "trimtab/dispatch.hpp"
#include "trimtab/route.hpp"

namespace trimtab {
namespace {

// Returns the number of ids.
template <class Id>
int check_ids(std::string_view operation, std::span<const Id> ids, int limit) {
  if (ids.size() > kMaxRoutes) {
    refuse<std::overflow_error>(operation, ": ", ids.size(), " ids, over the limit of ",
                                kMaxRoutes);
  }
  const int count = static_cast<int>(ids.size());
  const int bad =
      with_cpu_lanes([=](auto lanes) { return first_bad_id(lanes, ids.data(), count, limit); });
  if (bad < count) {
    refuse(operation, ": id ", ids[bad], " at position ", bad, " is out of range; expected 0 to ",
           limit - 1, ", or -1 for no route");
  }
  return count;
}

void check_fit(std::string_view who, int32_t most_rows, int capacity) {
  if (capacity > 0 && most_rows > capacity) {
    refuse<std::overflow_error>(who, " has ", most_rows,
                                " routes for one peer, over the capacity of ", capacity);
  }
}

// `counts` and `next_row` are scratch space of one element per bin.
template <class Keys>
void sort_into_bins(Keys keys, const BinGroups& groups, const SortedRoutes& out, int32_t* counts,
                    int32_t* next_row) {
  const SortOutput output(out);
  const auto id_count = static_cast<int>(out.rows.size());
  with_cpu_lanes([=](auto lanes) {
    lanes.for_each(groups.bin_count, [=](int bin) { counts[bin] = 0; });
    count_keys(lanes, keys, 0, id_count, output.rows, counts);
    check_fit("sort", groups.lay_out(lanes, counts, next_row), groups.capacity);
    groups.write_ends(lanes, counts, next_row, output.ends);
    assign_rows(lanes, groups, 0, id_count, next_row, output);
  });
}

}  // namespace

template <Index Id>
void count_routes(std::span<const Id> ids, std::span<int32_t> counts) {
  check_range("count_routes: experts", std::ssize(counts), 1, kMaxPhysicalSlots);
  const int experts = static_cast<int>(counts.size());
  const int count = check_ids("count_routes", ids, experts);
  count_ids(CpuLanes{}, ids.data(), count, experts, counts.data());
}

Router::Router(const Topology& topology, int source)
    : topology_(topology),
      source_(source),
      table_(RouteTable::words(topology)),
      counters_(topology.physical_slots()) {
  check_range("Router: source", source, 0, topology.ranks() - 1);
}

template <Index Id>
void Router::reroute(const Plan& plan, std::span<const Id> ids, std::span<Id> physical) {
  if (plan.topology() != topology_) refuse("reroute: the plan was made for another topology");
  check_size("reroute: the output", physical.size(), ids.size());
  const int count = check_ids("reroute", ids, topology_.experts());
  std::ranges::fill(counters_, 0);
  with_cpu_lanes([&](auto lanes) {
    const RouteTable table(topology_, table_.data());
    build_route_table(lanes, view_of(plan), source_, table);
    reroute_ids(lanes, topology_.experts(), table, ids.data(), count, counters_.data(),
                physical.data());
  });
}

template <Index Id>
void Router::sort(std::span<const Id> physical, std::span<int32_t> rows, int capacity) {
  check_size("sort: the output", rows.size(), physical.size());
  check_ids("sort", physical, topology_.physical_slots());
  // The route table is not needed any more, so it serves as scratch space.
  sort_into_bins(SlotKeys<Id>{.ids = physical.data(), .slot_count = topology_.physical_slots()},
                 BinGroups::by_rank(topology_, capacity), {.rows = rows}, counters_.data(),
                 table_.data());
}

template <Index Id>
void sort_by_rank(const Topology& topology, std::span<const Id> physical, int top_k, int capacity,
                  const SortedRoutes& out) {
  const BinGroups groups = check_sort_by_rank(topology, physical.size(), top_k, capacity, out);
  std::vector<int32_t> scratch(2 * groups.bin_count);
  sort_into_bins(RankKeys<Id>{.physical = physical.data(), .top_k = top_k, .topology = topology},
                 groups, out, scratch.data(), scratch.data() + groups.bin_count);
}

template <Index Id>
void sort_by_slot(std::span<const Id> ids, const SlotGroups& groups, const SortedRoutes& out) {
  const BinGroups bins = check_sort_by_slot(ids.size(), groups, out);
  std::vector<int32_t> scratch(2 * bins.bin_count);
  std::ranges::fill(out.row_routes, -1);
  sort_into_bins(SlotKeys<Id>{ids.data(), groups.first_id, groups.slot_count}, bins, out,
                 scratch.data(), scratch.data() + bins.bin_count);
}

void order_by_slot(const Topology& topology, std::span<const int32_t> arrivals,
                   std::span<int32_t> order, int capacity) {
  check_size("order_by_slot: arrivals", arrivals.size(), topology.physical_slots());
  check_range("order_by_slot: the least count", std::ranges::min(arrivals), 0, kMaxRoutes);
  const int64_t packed = std::accumulate(arrivals.begin(), arrivals.end(), int64_t{0});
  check_range("order_by_slot: the sum of arrivals", packed, 0, kMaxRoutes);
  check_size("order_by_slot: the output", order.size(),
             capacity > 0 ? int64_t{2} * topology.ranks() * capacity : packed);
  std::vector<int32_t> scratch(2 * arrivals.size());
  const ArrivalOrder layout(topology, arrivals.data(), capacity, scratch.data());
  check_fit("order_by_slot", layout.lay_out(CpuLanes{}), capacity);
  if (capacity > 0) std::ranges::fill(order, -1);
  with_cpu_lanes([&](auto lanes) {
    for (int cell = 0; cell < topology.physical_slots(); ++cell)
      layout.fill(lanes, cell, order.data(), std::ssize(order));
  });
}

void check_capacity(const Plan& plan, int capacity) {
  const Topology& topology = plan.topology();
  std::vector<int32_t> split(topology.physical_slots());
  for (int source = 0; source < topology.ranks(); ++source) {
    plan.split(source, split);
    check_fit(concat("rank ", source), most_rows_of_a_rank(CpuLanes{}, topology, split.data()),
              capacity);
  }
}

void count_by_layer(std::span<const int32_t> ids, int sources, int layers, int top_k,
                    std::span<int32_t> counts) {
  check_range("count_by_layer: the least extent", std::min({sources, layers, top_k}), 1,
              kMaxRoutes);
  const std::size_t rows = static_cast<std::size_t>(sources) * layers;
  const std::size_t experts = counts.size() / rows;
  const std::size_t tokens = ids.size() / rows / top_k;
  check_size("count_by_layer: ids", ids.size(), rows * tokens * top_k);
  std::ranges::fill(counts, 0);
  const int32_t* id = ids.data();
  for (std::size_t token = 0; token < sources * tokens; ++token) {
    int32_t* row = &counts[token / tokens * experts];
    for (int layer = 0; layer < layers; ++layer, row += sources * experts) {
      for (const int32_t* end = id + top_k; id < end; ++id) {
        check_range("an expert id", *id, -1, static_cast<int64_t>(experts) - 1);
        if (*id >= 0) ++row[*id];
      }
    }
  }
}

void ids_from_map(std::span<const bool> routing_map, int experts, int top_k,
                  std::span<int32_t> ids) {
  const int64_t tokens = tokens_in_map(routing_map, experts, top_k, ids);
  for (int64_t token = 0; token < tokens; ++token)
    list_experts(&routing_map[token * experts], experts, top_k, &ids[token * top_k]);
}

template void count_routes(std::span<const int32_t>, std::span<int32_t>);
template void count_routes(std::span<const int64_t>, std::span<int32_t>);
template void Router::reroute(const Plan&, std::span<const int32_t>, std::span<int32_t>);
template void Router::reroute(const Plan&, std::span<const int64_t>, std::span<int64_t>);
template void sort_by_rank(const Topology&, std::span<const int32_t>, int, int,
                           const SortedRoutes&);
template void sort_by_rank(const Topology&, std::span<const int64_t>, int, int,
                           const SortedRoutes&);
template void sort_by_slot(std::span<const int32_t>, const SlotGroups&, const SortedRoutes&);
template void sort_by_slot(std::span<const int64_t>, const SlotGroups&, const SortedRoutes&);
template void Router::sort(std::span<const int32_t>, std::span<int32_t>, int);
template void Router::sort(std::span<const int64_t>, std::span<int32_t>, int);

}  // namespace trimtab
