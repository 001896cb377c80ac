#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes/shared.hpp"
#include "support/errors.hpp"
#include "trimtab/dispatch.hpp"
#include "trimtab/topology.hpp"

// A stable counting sort of routes into bins: `count_keys`, `BinGroups::lay_out`, `assign_rows`.
// A CPU takes all routes as one interval. A GPU gives each warp an interval, with counters that
// start where those of the earlier intervals end, and gets the same result.
namespace trimtab {

// The bin of a route is its slot among `slot_count`, or -1.
template <class Id>
struct SlotKeys {
  const Id* ids = nullptr;
  int first_id = 0;
  int slot_count = 0;

  constexpr int operator()(int route) const {
    const Id id = ids[route];
    return id >= first_id && id < first_id + slot_count ? static_cast<int>(id - first_id) : -1;
  }
};

// The bin of a route is its rank, or -1 if an earlier route of the same token has that rank.
template <class Id>
struct RankKeys {
  const Id* physical = nullptr;
  int top_k = 1;
  Topology topology;

  constexpr int operator()(int route) const {
    const Id id = physical[route];
    if (id < 0 || id >= topology.physical_slots()) return -1;
    const int rank = topology.rank_of(static_cast<int>(id));
    const SlotKeys<Id> same_rank{physical, rank * topology.slots(), topology.slots()};
    bool is_repeated = false;
    for (int earlier = route - route % top_k; earlier < route; ++earlier)
      is_repeated |= same_rank(earlier) >= 0;
    return is_repeated ? -1 : rank;
  }
};

// Consecutive bins form groups. With a capacity, group g has rows [g, g + 1) * capacity.
struct BinGroups {
  int bin_count;
  int first_group_size;
  int group_size;  // of every later group
  int capacity;

  // The bins are physical slots, and the groups are ranks.
  static constexpr BinGroups by_rank(const Topology& topology, int capacity) {
    return {topology.physical_slots(), topology.slots(), topology.slots(), capacity};
  }

  constexpr int get_group(int bin) const {
    return bin < first_group_size ? 0 : 1 + (bin - first_group_size) / group_size;
  }
  constexpr int get_first_bin(int group) const {
    return group == 0 ? 0 : first_group_size + (group - 1) * group_size;
  }

  // Fills `first_row` [bins]. With a capacity, returns the largest number of rows in a group.
  template <class Lanes>
  TRIMTAB_SHARED int32_t lay_out(Lanes lanes, const int32_t* counts, int32_t* first_row) const {
    if (capacity == 0) {
      lanes.scan(bin_count, [=](int bin) { return counts[bin]; }, first_row);
      return 0;
    }
    const int group_count = get_group(bin_count - 1) + 1;
    lanes.for_each(group_count, [&](int group) {
      int32_t row = group * capacity;
      for (int bin = get_first_bin(group); bin < get_first_bin(group + 1); ++bin) {
        first_row[bin] = row;
        row += counts[bin];
      }
    });
    return lanes.max(bin_count, [&](int bin) { return get_end(counts, first_row, bin); });
  }

  // Fills `ends` as `SortedRoutes` describes it, unless it is null.
  template <class Lanes>
  TRIMTAB_SHARED void write_ends(Lanes lanes, const int32_t* counts, const int32_t* first_row,
                                 int32_t* ends) const {
    lanes.for_each(ends != nullptr ? bin_count : 0, [&](int bin) {
      const int32_t end = get_end(counts, first_row, bin);
      ends[bin] = capacity > 0 ? lesser(end, capacity) : end;
    });
  }

 private:
  constexpr int32_t get_end(const int32_t* counts, const int32_t* first_row, int bin) const {
    return first_row[bin] + counts[bin] - first_row[get_first_bin(get_group(bin))];
  }
};

// `SortedRoutes` in a form that a kernel can take. Empty outputs are null.
struct SortOutput {
  int32_t* rows;
  int32_t* ends;
  int32_t* row_routes;
  int64_t row_limit;

  explicit SortOutput(const SortedRoutes& out)
      : rows(out.rows.data()),
        ends(out.ends.empty() ? nullptr : out.ends.data()),
        row_routes(out.row_routes.empty() ? nullptr : out.row_routes.data()),
        row_limit(out.row_routes.empty() ? kMaxRoutes : std::ssize(out.row_routes)) {}
};

// Stores the keys of routes [begin, end), and adds them to `counters`.
template <class Lanes, class Keys>
TRIMTAB_SHARED void count_keys(Lanes lanes, const Keys& keys, int begin, int end,
                               int32_t* stored_keys, int32_t* counters) {
  lanes.histogram(
      end - begin, [&](int i) { return stored_keys[begin + i] = keys(begin + i); }, counters);
}

// Replaces the keys in `output.rows` [begin, end) with rows. `next_row` holds each bin's next row.
template <class Lanes>
TRIMTAB_SHARED void assign_rows(Lanes lanes, const BinGroups& groups, int begin, int end,
                                int32_t* next_row, const SortOutput& output) {
  int32_t* rows = output.rows + begin;
  lanes.for_each_ranked(
      end - begin, [=](int i) { return rows[i]; }, next_row,
      [&](int i, int32_t row) {
        const bool fits =
            row < output.row_limit &&
            (groups.capacity == 0 || row / groups.capacity == groups.get_group(rows[i]));
        rows[i] = fits ? row : -1;
        if (fits && output.row_routes != nullptr) output.row_routes[row] = begin + i;
      });
}

inline BinGroups check_sort(std::size_t id_count, const BinGroups& groups,
                            const SortedRoutes& out) {
  check_range("sort: the number of ids", static_cast<int64_t>(id_count), 0, kMaxRoutes);
  check_range("sort: capacity", groups.capacity, 0,
              kMaxRoutes / (groups.get_group(groups.bin_count - 1) + 1));
  check_size("sort: rows", out.rows.size(), id_count);
  check_size("sort: ends", out.ends.size(), groups.bin_count);
  return groups;
}

inline BinGroups check_sort_by_rank(const Topology& topology, std::size_t id_count, int top_k,
                                    int capacity, const SortedRoutes& out) {
  check_range("sort_by_rank: top_k", top_k, id_count > 0 ? 1 : 0, kMaxRoutes);
  check_size("sort_by_rank: row_routes", out.row_routes.size(), 0);
  return check_sort(id_count, {topology.ranks(), 1, 1, capacity}, out);
}

inline BinGroups check_sort_by_slot(std::size_t id_count, const SlotGroups& groups,
                                    const SortedRoutes& out) {
  check_range("sort_by_slot: slot_count", groups.slot_count, 1, kMaxPhysicalSlots);
  check_range("sort_by_slot: first_id", groups.first_id, 0, kMaxPhysicalSlots);
  check_range("sort_by_slot: local_count", groups.local_count, 0, groups.slot_count);
  const int replica_count = greater(groups.slot_count - groups.local_count, 1);
  return check_sort(id_count,
                    {groups.slot_count, groups.local_count, replica_count, groups.capacity}, out);
}

}  // namespace trimtab
