#pragma once

#include <cstdint>

#include "lanes/shared.hpp"
#include "plan/plan_words.hpp"

namespace trimtab {

// A run of an expert's routes, numbered in source order.
struct Interval {
  int32_t begin = 0;
  int32_t end = 0;

  constexpr int32_t size() const { return end - begin; }
  constexpr int32_t overlap(Interval other) const {
    return greater(lesser(end, other.end) - greater(begin, other.begin), 0);
  }
  constexpr Interval following(int32_t length) const { return {end, end + length}; }
  // What lies past `matched`, renumbered to start from `base`.
  constexpr Interval leftover(int32_t matched, int32_t base) const {
    return {base + greater(begin - matched, 0), base + greater(end - matched, 0)};
  }
};

// Shares one source's routes to one expert among the expert's slots. A slot's quota is filled
// from its own rank, then its own domain, then anywhere. The last two stages lay the unmatched
// routes and the unfilled quotas end to end and match what overlaps, so both sums are exact.
class ExpertSplit {
 public:
  TRIMTAB_SHARED ExpertSplit(const PlanView& plan, int expert, int source)
      : plan_(plan), expert_(expert), source_(source), own_(plan.topology.domain_of(source)) {}

  // Calls visit(slot, routes) for each of the expert's slots, in rising order.
  template <class Visit>
  TRIMTAB_SHARED void for_each_share(Visit visit) const {
    if (*plan_.proportional != 0) return for_each_proportional_share(visit);
    int slot = plan_.first_holder[expert_];
    Domain domain = domain_from(slot);
    const Supply supply = locate_supply(domain);
    for (int32_t unfilled_before = 0;; domain = domain_from(slot)) {
      Interval wanted;
      for (; slot != domain.end; slot = plan_.next_holder[slot]) {
        const Holder holder = holder_in(slot);
        wanted = wanted.following(holder.wanted);
        int32_t routes = holder.rank == source_ ? holder.local : 0;
        if (domain.first_rank == own_.begin) routes += supply.in_domain.overlap(wanted);
        routes += supply.anywhere.overlap(wanted.leftover(domain.matched, unfilled_before));
        visit(slot, routes);
      }
      if (slot < 0) return;
      unfilled_before += wanted.end - domain.matched;
    }
  }

 private:
  struct Holder {
    int rank;
    int32_t local;   // the part of its quota that its own rank fills
    int32_t wanted;  // the rest
  };
  struct Domain {
    int first_rank = 0;
    int end = -1;              // the first holder beyond it
    int32_t local = 0;         // routes that stay on their rank
    Interval local_at_source;  // of those, the source's
    int32_t matched = 0;       // other routes that stay in the domain
  };
  struct Supply {
    Interval in_domain;
    Interval anywhere;
  };

  TRIMTAB_SHARED Holder holder_in(int slot) const {
    const int rank = plan_.topology.rank_of(slot);
    const int32_t local = lesser(plan_.slot_tokens[slot], plan_.routes(rank, expert_));
    return {rank, local, plan_.slot_tokens[slot] - local};
  }

  // Own rank first, then each slot in turn takes its part of what every source has left. Rounding
  // the ends of the sources' intervals keeps both sums exact.
  template <class Visit>
  TRIMTAB_SHARED void for_each_proportional_share(Visit visit) const {
    Interval own{routes_between(0, source_), routes_between(0, source_ + 1)};
    int32_t left = plan_.total(expert_);
    for (int slot = plan_.first_holder[expert_]; slot >= 0; slot = plan_.next_holder[slot]) {
      const Holder holder = holder_in(slot);
      own.begin -= holder.rank < source_ ? holder.local : 0;
      own.end -= holder.rank <= source_ ? holder.local : 0;
      left -= holder.local;
    }
    for (int slot = plan_.first_holder[expert_]; slot >= 0; slot = plan_.next_holder[slot]) {
      const Holder holder = holder_in(slot);
      const int64_t whole = left > 0 ? left : 1;
      const Interval taken{static_cast<int32_t>(int64_t{own.begin} * holder.wanted / whole),
                           static_cast<int32_t>(int64_t{own.end} * holder.wanted / whole)};
      visit(slot, taken.size() + (holder.rank == source_ ? holder.local : 0));
      own = {own.begin - taken.begin, own.end - taken.end};
      left -= holder.wanted;
    }
  }

  // The domain whose first holder is `slot`.
  TRIMTAB_SHARED Domain domain_from(int slot) const {
    const RankRange ranks = plan_.topology.domain_of(plan_.topology.rank_of(slot));
    Domain domain;
    domain.first_rank = ranks.begin;
    int32_t wanted = 0;
    for (; slot >= 0 && slot < ranks.end * plan_.topology.slots(); slot = plan_.next_holder[slot]) {
      const Holder holder = holder_in(slot);
      domain.local += holder.local;
      domain.local_at_source.begin += holder.rank < source_ ? holder.local : 0;
      domain.local_at_source.end += holder.rank <= source_ ? holder.local : 0;
      wanted += holder.wanted;
    }
    domain.end = slot;
    domain.matched = lesser(wanted, routes_between(ranks.begin, ranks.end) - domain.local);
    return domain;
  }

  // Where the source's routes lie among those that leave their rank, and their domain.
  TRIMTAB_SHARED Supply locate_supply(Domain domain) const {
    int32_t exported_before = routes_between(0, own_.begin);
    while (domain.first_rank < own_.begin) {
      exported_before -= domain.local + domain.matched;
      if (domain.end < 0) break;
      domain = domain_from(domain.end);
    }
    if (domain.first_rank != own_.begin) domain = {};
    const Interval in_domain{routes_between(own_.begin, source_) - domain.local_at_source.begin,
                             routes_between(own_.begin, source_ + 1) - domain.local_at_source.end};
    return {in_domain, in_domain.leftover(domain.matched, exported_before)};
  }

  TRIMTAB_SHARED int32_t routes_between(int begin, int end) const {
    return plan_.routes_from({begin, end}, expert_);
  }

  PlanView plan_;
  int expert_;
  int source_;
  RankRange own_;
};

// Calls visit(slot, routes) for each slot of `expert`, with what `source` sends to it.
template <class Visit>
TRIMTAB_SHARED void for_each_share(const PlanView& plan, int expert, int source, Visit visit) {
  if (plan.is_copied(expert)) {
    ExpertSplit(plan, expert, source).for_each_share(visit);
  } else {
    visit(plan.first_holder[expert], plan.routes(source, expert));
  }
}

// Fills routes [physical slots] with what `source` sends to each slot.
template <class Lanes>
TRIMTAB_SHARED void split_source(Lanes lanes, PlanView plan, int source, int32_t* routes) {
  lanes.for_each(plan.topology.physical_slots(), [&](int slot) { routes[slot] = 0; });
  lanes.for_each(plan.topology.experts(), [&](int expert) {
    for_each_share(plan, expert, source, [&](int slot, int32_t share) { routes[slot] = share; });
  });
}

// Fills routes [ranks, slots] with what each source sends to each slot of `rank`.
template <class Lanes>
TRIMTAB_SHARED void split_arrivals(Lanes lanes, PlanView plan, int rank, int32_t* routes) {
  lanes.for_each(plan.topology.physical_slots(), [&](int cell) {
    const int source = plan.topology.rank_of(cell);
    const int target = rank * plan.topology.slots() + plan.topology.slot_of(cell);
    const int expert = plan.slot_expert[target];
    routes[cell] = expert >= 0 ? plan.routes(source, expert) : 0;
    if (expert < 0 || !plan.is_copied(expert)) return;
    ExpertSplit(plan, expert, source).for_each_share([&](int slot, int32_t share) {
      if (slot == target) routes[cell] = share;
    });
  });
}

}  // namespace trimtab
