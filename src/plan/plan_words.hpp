#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes/shared.hpp"
#include "trimtab/plan.hpp"
#include "trimtab/topology.hpp"

namespace trimtab {

// A plan's tables, laid out in one array in the same way on CPUs and GPUs.
template <class Word>
struct PlanWords {
  Topology topology;
  // [ranks + 1, experts]: routes from all lower sources. Running sums cost no more to keep than
  // the load, and give any run of sources in constant time.
  Word* cumulative;
  Word* totals;        // [experts]: the last row of `cumulative`, or a copy of it
  Word* slot_expert;   // [physical slots]
  Word* slot_tokens;   // [physical slots]
  Word* first_holder;  // [experts]: the lowest slot that holds the expert
  Word* next_holder;   // [physical slots]: the next slot with the same expert, or -1
  Word* home_slot;     // [experts]: where the expert would be with no balancing
  Word* proportional;  // [1]: nonzero for UltraEP's split

  constexpr PlanWords(const Topology& shape, Word* words)
      : PlanWords(shape, words, words + load_words(shape)) {}

  // The small tables apart from the load, so that a kernel can keep them in shared memory.
  constexpr PlanWords(const Topology& shape, Word* load, Word* tables)
      : topology(shape),
        cumulative(load),
        totals(load + shape.ranks() * shape.experts()),
        slot_expert(tables),
        slot_tokens(slot_expert + shape.physical_slots()),
        first_holder(slot_tokens + shape.physical_slots()),
        next_holder(first_holder + shape.experts()),
        home_slot(next_holder + shape.physical_slots()),
        proportional(home_slot + shape.experts()) {}

  static constexpr int load_words(const Topology& shape) {
    return (shape.ranks() + 1) * shape.experts();
  }
  static constexpr int table_words(const Topology& shape) {
    return 3 * shape.physical_slots() + 2 * shape.experts() + 1;
  }

  constexpr int32_t routes_before(int source, int expert) const {
    return cumulative[source * topology.experts() + expert];
  }
  constexpr int32_t routes(int source, int expert) const {
    return routes_before(source + 1, expert) - routes_before(source, expert);
  }
  constexpr int32_t routes_from(RankRange sources, int expert) const {
    return routes_before(sources.end, expert) - routes_before(sources.begin, expert);
  }
  constexpr int32_t total(int expert) const { return totals[expert]; }
  constexpr bool is_copied(int expert) const { return next_holder[first_holder[expert]] >= 0; }
};

using PlanView = PlanWords<const int32_t>;
using PlanDraft = PlanWords<int32_t>;

inline PlanView view_of(const Plan& plan) { return {plan.topology(), plan.words().data()}; }

}  // namespace trimtab
