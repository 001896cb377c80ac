#pragma once

#include <cstdint>

#include "lanes/shared.hpp"
#include "plan/plan_words.hpp"
#include "plan/split.hpp"

namespace trimtab {

// These work on a run of ids. A CPU takes all ids as one run. A GPU gives each warp a run, with
// counters that start where the earlier runs' end, and gets the same result.

// The id if it is below `limit`, else -1, so that no bad id can index a table.
template <class Id>
constexpr int checked_id(Id id, int limit) {
  return id >= 0 && id < limit ? static_cast<int>(id) : -1;
}

// The position of the first id that is neither -1 nor below `limit`; `count` if there is none.
template <class Lanes, class Id>
TRIMTAB_SHARED int first_bad_id(Lanes lanes, const Id* ids, int count, int limit) {
  return count -
         lanes.max(count, [=](int i) { return ids[i] < -1 || ids[i] >= limit ? count - i : 0; });
}

template <class Lanes, class Id>
TRIMTAB_SHARED void count_ids(Lanes lanes, const Id* ids, int count, int limit, int32_t* counts) {
  lanes.for_each(limit, [=](int id) { counts[id] = 0; });
  lanes.histogram(count, [=](int i) { return checked_id(ids[i], limit); }, counts);
}

// All that one source rank needs of a plan to reroute its tokens, in one array.
struct RouteTable {
  int32_t* split;      // [physical slots]
  int32_t* next_slot;  // [physical slots]: the next slot with the same expert, or -1
  // [-1, experts): the slot that takes all of an expert's tokens, or `mark(expert)` if several do.
  int32_t* destination;
  int32_t* first_slot;   // [experts]: the first slot that takes any of the expert's tokens
  int32_t* token_count;  // [experts]

  constexpr RouteTable(const Topology& topology, int32_t* words)
      : split(words),
        next_slot(split + topology.physical_slots()),
        destination(next_slot + topology.physical_slots() + 1),
        first_slot(destination + topology.experts()),
        token_count(first_slot + topology.experts()) {}

  static constexpr int words(const Topology& topology) {
    return 2 * topology.physical_slots() + 1 + 3 * topology.experts();
  }
  // Its own inverse; maps every slot, and -1, to a negative number.
  static constexpr int mark(int expert) { return -2 - expert; }
};

// No lane reads what another writes, so `lanes` needs no barrier.
template <class Lanes>
TRIMTAB_SHARED void build_route_table(Lanes lanes, PlanView plan, int source, RouteTable table) {
  lanes.for_each(plan.topology.experts(), [=](int expert) {
    const int32_t token_count = plan.routes(source, expert);
    int first_slot = plan.first_holder[expert];
    int32_t first_share = 0;
    for_each_share(plan, expert, source, [&](int slot, int32_t share) {
      table.split[slot] = share;
      first_slot = first_share == 0 ? slot : first_slot;
      first_share = first_share == 0 ? share : first_share;
    });
    table.destination[expert] = first_share == token_count ? first_slot : RouteTable::mark(expert);
    table.first_slot[expert] = first_slot;
    table.token_count[expert] = token_count;
  });
  lanes.for_each(plan.topology.physical_slots(), [=](int slot) {
    table.next_slot[slot] = plan.next_holder[slot];
    if (plan.slot_expert[slot] < 0) table.split[slot] = 0;
  });
  lanes.once([=] { table.destination[-1] = -1; });
}

// Permutes [0, count) as dealing cards to 32 piles and stacking the piles would. Any 32 routes in
// a row then reach an expert's slots in proportion, so no receiver gets its share in one burst.
constexpr int32_t dealt_position(int32_t ordinal, int32_t count) {
  constexpr int kPiles = 32;
  const int pile = ordinal % kPiles;
  return pile * (count / kPiles) + lesser(pile, count % kPiles) + ordinal / kPiles;
}

// `seen` [experts] counts the routes before this run. `physical` may be `ids`.
template <class Lanes, class Id>
TRIMTAB_SHARED void reroute_ids(Lanes lanes, int experts, RouteTable table, const Id* ids,
                                int count, int32_t* seen, Id* physical) {
  // Most experts have one destination for this source: a vector gather settles those.
  lanes.for_each(count,
                 [=](int i) { physical[i] = table.destination[checked_id(ids[i], experts)]; });

  const auto marked_expert = [=](int i) { return RouteTable::mark(static_cast<int>(physical[i])); };
  lanes.for_each_ranked(count, marked_expert, seen, [=](int i, int32_t ordinal) {
    const int expert = marked_expert(i);
    int32_t position = dealt_position(ordinal, table.token_count[expert]);
    int slot = table.first_slot[expert];
    while (position >= table.split[slot] && table.next_slot[slot] >= 0) {
      position -= table.split[slot];
      slot = table.next_slot[slot];
    }
    physical[i] = slot;
  });
}

}  // namespace trimtab
