#pragma once

#include <cstdint>

#include "lanes/shared.hpp"
#include "plan/plan_words.hpp"
#include "plan/spill.hpp"
#include "support/errors.hpp"
#include "trimtab/load.hpp"
#include "trimtab/planner.hpp"

namespace trimtab {

// The stages of planning. A CPU runs them in turn, and a kernel spreads them over its warps.

// Any count that is negative or too large gets its top bit set.
constexpr uint32_t saturate(int32_t count) { return static_cast<uint32_t>(count); }
constexpr uint32_t saturate(int64_t count) {
  return static_cast<uint64_t>(count) >> 32U != 0 ? 1U << 31U : static_cast<uint32_t>(count);
}

// Fills `plan.cumulative`. Returns false if a count is negative or an expert's sum overflows.
template <class Lanes, class Count>
TRIMTAB_SHARED bool accumulate_load(Lanes lanes, const Load<Count>& load, const PlanDraft& plan) {
  const auto saturated = [load](int source, int expert) { return saturate(load(source, expert)); };
  return lanes.scan_columns(load.ranks, load.experts, saturated, plan.cumulative);
}

// Puts every expert on its owner rank alone. `home_words` are `Planner::home_words`.
template <class Lanes>
TRIMTAB_SHARED void place_on_owners(Lanes lanes, const int32_t* home_words, PlanDraft plan) {
  const int slot_count = plan.topology.physical_slots();
  lanes.for_each(slot_count, [=](int slot) { plan.slot_expert[slot] = home_words[slot]; });
  lanes.for_each(plan.topology.experts(),
                 [=](int expert) { plan.home_slot[expert] = home_words[slot_count + expert]; });
  lanes.once([=] { *plan.proportional = 0; });
}

// Gives each slot all tokens of its expert.
template <class Lanes>
TRIMTAB_SHARED void assign_all_tokens(Lanes lanes, PlanDraft plan) {
  lanes.for_each(plan.topology.physical_slots(), [=](int slot) {
    const int expert = plan.slot_expert[slot];
    const int32_t total = plan.total(greater(expert, 0));
    plan.slot_tokens[slot] = expert >= 0 ? total : 0;
  });
}

template <class Lanes>
TRIMTAB_SHARED int64_t all_routes(Lanes lanes, const PlanDraft& plan) {
  return lanes.sum(plan.topology.experts(), [&](int expert) { return plan.total(expert); });
}

template <class Lanes>
TRIMTAB_SHARED void link_holders(Lanes lanes, const PlanDraft& plan) {
  lanes.for_each(plan.topology.experts(), [&](int expert) { plan.first_holder[expert] = -1; });
  lanes.link(plan.topology.physical_slots(), plan.slot_expert, plan.first_holder, plan.next_holder);
}

// Adds the plan's routes per expert to a ring, as `remember` describes it.
template <class Lanes, class Word>
TRIMTAB_SHARED void remember_totals(Lanes lanes, const PlanWords<Word>& plan, int32_t* ring,
                                    int steps) {
  const int experts = plan.topology.experts();
  const int row = ring[0];
  lanes.for_each(experts,
                 [&](int expert) { ring[1 + row * experts + expert] = plan.total(expert); });
  lanes.once([&] { ring[0] = row + 1 < steps ? row + 1 : 0; });
}

inline int steps_in_ring(const Topology& topology, std::size_t words) {
  if (words % topology.experts() != 1 % topology.experts() || words < 2 || words > kMaxLoadCells)
    refuse("a ring has ", words, " words, expected 1 + steps x ", topology.experts());
  return static_cast<int>((words - 1) / topology.experts());
}

}  // namespace trimtab
