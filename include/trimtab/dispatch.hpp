#pragma once

#include <cstdint>
#include <span>

#include "trimtab/load.hpp"
#include "trimtab/topology.hpp"

// The index arithmetic of a dispatch that sends a token once to each destination rank. The source
// rank calls `sort_by_rank`. The destination rank calls `sort_by_slot` on the ids that arrive with
// the tokens, and expands each token into one row per route. Both sorts are stable.
namespace trimtab {

struct SortedRoutes {
  /// [tokens, top_k]: each route's row in the sorted buffer, or -1 if it has none.
  std::span<int32_t> rows{};
  /// One element per rank or slot: where its rows end, counted from the start of its group.
  std::span<int32_t> ends{};
  /// The inverse of `rows`, with -1 for unused rows. It may be empty; otherwise a route whose row
  /// would lie past its end gets none.
  std::span<int32_t> row_routes{};
};

/// Gives a row to each token's first route to each rank. A rank is a group, so `ends` holds the
/// token counts. With a `capacity`, rank r's rows start at r * capacity.
template <Index Id>
void sort_by_rank(const Topology& topology, std::span<const Id> physical, int top_k, int capacity,
                  const SortedRoutes& out);

/// One rank's slots, as two groups that are computed separately: local experts, then replicas.
struct SlotGroups {
  int first_id = 0;     ///< the id of slot 0; ids of no slot get no row
  int slot_count = 1;   ///< in both groups
  int local_count = 0;  ///< the slots in the first group
  int capacity = 0;     ///< the row at which the second group starts; 0 packs the groups
};

template <Index Id>
void sort_by_slot(std::span<const Id> ids, const SlotGroups& groups, const SortedRoutes& out);

}  // namespace trimtab
