#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "lanes/items.hpp"
#include "lanes/shared.hpp"
#include "plan/plan_words.hpp"
#include "trimtab/load.hpp"
#include "trimtab/prices.hpp"

namespace trimtab {

// Ranks may end 1/200 above the mean: the last half percent would cost a replica on every rank.
inline constexpr int kToleranceDivisor = 200;
// A domain whose mean is above that target delays every rank, so its tolerance is smaller.
inline constexpr int kBusiestToleranceDivisor = 1000;
// The search for a feasible target load stops within 1/4000 of the mean.
inline constexpr int kResolutionDivisor = 4000;

// The scratch space holds each rank's load, then the state of one domain.
constexpr std::size_t get_spill_scratch_bytes(const Topology& topology) {
  constexpr int kArraysPerDomain = 5;
  return sizeof(int64_t) * (topology.ranks() + kArraysPerDomain * topology.domain_size());
}

// Returns how many low bits of a key hold a rank with a flag, or a local slot.
TRIMTAB_SHARED int count_index_bits(const Topology& topology) {
  const int largest_index = greater(2 * topology.domain_size(), topology.home_slots()) - 1;
#ifdef __CUDA_ARCH__
  return 32 - __clz(largest_index);
#else
  return 32 - std::countl_zero(static_cast<uint32_t>(largest_index));
#endif
}

// Balances one domain of a plan. Loads are costs in token equivalents, and ranks are numbered from
// the domain's first. `Ranks` is `MemoryItems` or `RegisterItems`.
//
// The state consists of keys: an amount, multiplied by a power of two, plus the complement of an
// index. An arg-max is then a single max, ties go to the lower index, and subtracting a scaled
// amount keeps the index. A rank's index is 2 * rank + a flag.
template <class Ranks>
class DomainSpill {
 public:
  // `rank_loads` has the load of each rank of the plan before balancing.
  template <class Lanes>
  TRIMTAB_SHARED DomainSpill(Lanes lanes, const PlanDraft& plan, RankRange domain,
                             const Prices& prices, const int32_t* rank_loads, std::byte* scratch)
      : ranks_(lanes, domain.size(), scratch),
        prices_(prices),
        slot_count_(plan.topology.slots()),
        local_slot_count_(plan.topology.home_slots()),
        index_bits_(count_index_bits(plan.topology)),
        rank_loads_(rank_loads + domain.begin),
        expert_totals_(plan.totals),
        slot_expert_(plan.slot_expert + domain.begin * slot_count_),
        slot_tokens_(plan.slot_tokens + domain.begin * slot_count_) {}

  // Brings every rank down from `unbalanced`, the largest load, to `target` or to the lowest
  // feasible load found above it, which it returns.
  TRIMTAB_SHARED int32_t balance(int32_t unbalanced, int32_t target, bool reset_first) {
    if (reset_first) reset_replicas();
    const int32_t break_even_load = unbalanced - prices_.least_gain;
    if (break_even_load <= target) return greater(target, unbalanced);
    const int32_t resolution = greater(target / kResolutionDivisor, 1);

    // A feasible target is usually close, so double the stride until one is found, then bisect.
    int32_t infeasible = target - 1;
    int32_t feasible = unbalanced;
    int64_t stride = greater(target / kToleranceDivisor, 1);
    while (true) {
      const bool fits = try_target(target);
      feasible = fits ? target : feasible;
      infeasible = fits ? infeasible : target;
      const bool has_converged = feasible - infeasible <= resolution;
      if (fits && has_converged && target < break_even_load) return target;
      reset_replicas();
      if (has_converged && feasible >= break_even_load) return unbalanced;
      const auto step = static_cast<int32_t>(lesser<int64_t>(stride, (feasible - infeasible) / 2));
      target = has_converged ? feasible : infeasible + step;
      stride *= fits ? 1 : 2;
    }
  }

 private:
  using Key = Ranks::Value;
  using Rank = Ranks::Item;
  using KeyArray = Ranks::Array;
  static constexpr Key kMaxKey = std::numeric_limits<Key>::max();

  constexpr Key scale(int32_t amount) const { return Key{amount} << index_bits_; }
  constexpr Key make_key(int32_t amount, int index) const {
    return scale(amount) + (index_mask_ - index);
  }
  constexpr int32_t get_amount(Key key) const { return static_cast<int32_t>(key >> index_bits_); }
  constexpr int get_index(Key key) const { return static_cast<int>(~key & index_mask_); }
  constexpr int get_rank(Key key) const { return get_index(key) >> 1; }
  static constexpr bool has_flag(Key key) { return (key & 1) == 0; }

  TRIMTAB_SHARED void reset_replicas() {
    ranks_.for_each([&](Rank rank) {
      const int first = rank.index * slot_count_;
      for (int slot = first; slot < first + slot_count_; ++slot) {
        const int expert = slot < first + local_slot_count_ ? slot_expert_[slot] : -1;
        slot_expert_[slot] = expert;
        slot_tokens_[slot] = expert >= 0 ? expert_totals_[expert] : 0;
      }
    });
  }

  TRIMTAB_SHARED void start_trial(int32_t target) {
    max_capacity_ = scale(target - prices_.arrival - prices_.slot - prices_.copy);
    ranks_.for_each([&](Rank rank) {
      Key largest = 0;
      for (int slot = 0; slot < local_slot_count_; ++slot)
        largest = greater(largest, make_key(slot_tokens_[rank.index * slot_count_ + slot], slot));
      largest_[rank] = largest;
      excess_[rank] = make_key(rank_loads_[rank.index] - target, 2 * rank.index);
      set_next_slot(rank, rank.index * slot_count_ + local_slot_count_);
      update_capacity(rank);
    });
  }

  TRIMTAB_SHARED void set_next_slot(Rank rank, int slot) {
    next_slot_[rank] = slot;
    const bool is_last_slot = slot + 1 == (rank.index + 1) * slot_count_;
    capacity_index_[rank] = make_key(0, 2 * rank.index + (is_last_slot ? 1 : 0));
  }

  // The free capacity is the number of tokens that a further replica could compute.
  TRIMTAB_SHARED void update_capacity(Rank rank) {
    const Key capacity = lesser(capacity_offset_ - excess_[rank], max_capacity_);
    capacity_[rank] = (capacity & tile_mask_) | capacity_index_[rank];
  }

  // Each move fills the emptiest rank even if that takes the source rank below the target: the
  // source has received no replica, so it still has the slots to fill its own gap. A move leaves
  // its destination full or its expert empty, and a full rank never gives, so no rank receives an
  // expert twice.
  TRIMTAB_SHARED bool try_target(int32_t target) {
    start_trial(target);
    Key emptiest = find_emptiest();
    while (true) {
      Key fullest = find_source(emptiest);
      // Nearly all moves are of this kind, and each one's latency adds to a kernel's time.
      while (can_fill(fullest, emptiest)) {
        emptiest = fill_destination(get_rank(fullest), emptiest);
        fullest = find_source(emptiest);
      }
      if (fullest <= index_mask_) fullest = find_largest_overloaded();
      if (fullest == 0 || emptiest <= index_mask_) return fullest == 0;
      if (!move_tokens(get_rank(fullest), emptiest)) return false;
      emptiest = find_emptiest();
    }
  }

  // Returns whether `fullest` is overloaded and unflagged, and gains by filling `emptiest`. It is
  // one comparison, so that it compiles to one branch.
  TRIMTAB_SHARED bool can_fill(Key fullest, Key emptiest) const {
    const Key threshold = select(emptiest > min_useful_capacity_, index_mask_, kMaxKey);
    return (fullest & 1) * fullest > threshold;
  }

  TRIMTAB_SHARED Key find_emptiest() {
    return ranks_.max([&](Rank rank) { return capacity_[rank]; });
  }

  // Returns the fullest rank's excess key, flagged if its largest expert cannot fill the capacity.
  // Capacity that a last slot leaves unused is lost, so for one only unflagged ranks count.
  TRIMTAB_SHARED Key find_source(Key emptiest) {
    const Key capacity = emptiest & ~index_mask_;
    const Key flagging_mask = has_flag(emptiest) ? 0 : ~Key{1};
    return ranks_.max([&](Rank rank) {
      return select(largest_[rank] >= capacity, excess_[rank], excess_[rank] & flagging_mask);
    });
  }

  // Returns a key of the overloaded rank with the largest expert, or 0 if there is none.
  TRIMTAB_SHARED Key find_largest_overloaded() {
    return ranks_.max([&](Rank rank) {
      const Key key =
          greater(largest_[rank] & ~index_mask_, scale(1)) + make_key(0, 2 * rank.index);
      return excess_[rank] > index_mask_ ? key : 0;
    });
  }

  // Moves `token_count` tokens of the expert that `largest` names to the destination's next slot.
  // Returns the key of the source rank's largest expert after that.
  TRIMTAB_SHARED Key add_replica(int source, Key largest, int destination, int32_t token_count) {
    const int first_slot = source * slot_count_;
    const int source_slot = get_index(largest);
    const int expert = slot_expert_[first_slot + source_slot];
    const Key next_largest = ranks_.subtract_and_max(
        slot_tokens_ + first_slot, local_slot_count_, source_slot, token_count,
        [&](int32_t tokens, int slot) { return make_key(tokens, slot); });
    ranks_.store_at(next_slot_, destination, slot_expert_, expert);
    ranks_.store_at(next_slot_, destination, slot_tokens_, token_count);
    return next_largest;
  }

  // A move whose source can fill the capacity. Returns the next emptiest rank's capacity key.
  TRIMTAB_SHARED Key fill_destination(int source, Key emptiest) {
    const Key capacity = emptiest & ~index_mask_;
    const int destination = get_rank(emptiest);
    const Key largest = ranks_.get(largest_, source);
    const Key next_largest = add_replica(source, largest, destination, get_amount(emptiest));
    const Key reduction = capacity - scale(prices_.copy);
    ranks_.update(source, destination, [&](Rank rank) {
      // An expert that gives all its tokens also stops costing a slot.
      const bool keeps_tokens = largest_[rank] > (capacity | index_mask_);
      const Key own_reduction = select(keeps_tokens, reduction, reduction + scale(prices_.slot));
      const Key excess = excess_[rank] - select(rank.index == source, own_reduction, Key{0});
      // A key of 0 has neither excess nor capacity.
      excess_[rank] = select(rank.index == destination, Key{0}, excess);
      update_capacity(rank);
    });
    ranks_.set(largest_, source, next_largest);
    return find_emptiest();
  }

  // Any move. Returns false, and moves nothing, if the source rank's load would not fall.
  TRIMTAB_SHARED bool move_tokens(int source, Key emptiest) {
    const int destination = get_rank(emptiest);
    const Key largest = ranks_.get(largest_, source);
    const int32_t available = get_amount(largest);
    const int32_t token_count = lesser(get_amount(emptiest), available);
    const int32_t reduction =
        prices_.of(available) - prices_.of(available - token_count) - prices_.copy;
    if (reduction <= 0) return false;
    ranks_.set(largest_, source, add_replica(source, largest, destination, token_count));
    // The replica cannot start before it has arrived.
    const Key earliest_start = -max_capacity_ - scale(prices_.slot + prices_.copy);
    const Key added_load = scale(prices_.of(token_count) + prices_.copy);
    ranks_.update(source, destination, [&](Rank rank) {
      const bool is_destination = rank.index == destination;
      const Key filled =
          greater(excess_[rank], earliest_start) + select(is_destination, added_load, Key{0});
      const Key excess = excess_[rank] - select(rank.index == source, scale(reduction), Key{0});
      excess_[rank] = select(is_destination, has_flag(emptiest) ? 0 : filled, excess);
      set_next_slot(rank, static_cast<int>(next_slot_[rank]) + (is_destination ? 1 : 0));
      update_capacity(rank);
    });
    return true;
  }

  Ranks ranks_;
  Prices prices_;
  int slot_count_;
  int local_slot_count_;
  int index_bits_;
  Key index_mask_ = scale(1) - 1;
  Key tile_mask_ = scale(-prices_.tile);
  Key capacity_offset_ = index_mask_ - scale(prices_.slot + prices_.copy);
  Key min_useful_capacity_ = scale(prices_.copy) + index_mask_;
  Key max_capacity_ = 0;
  const int32_t* rank_loads_;
  const int32_t* expert_totals_;
  int32_t* slot_expert_;
  int32_t* slot_tokens_;
  KeyArray excess_ = ranks_.allocate_array();          // the load minus the target, by rank
  KeyArray capacity_ = ranks_.allocate_array();        // by rank, flagged if it has one slot left
  KeyArray capacity_index_ = ranks_.allocate_array();  // the low bits of `capacity_`
  KeyArray largest_ = ranks_.allocate_array();         // the largest local expert's tokens, by slot
  KeyArray next_slot_ = ranks_.allocate_array();       // not a key: the first free replica slot
};

// `load` is at most `kMaxRoutes`, so 32-bit unsigned arithmetic, which is fast on a GPU, suffices.
constexpr int32_t compute_target_load(int64_t load, int rank_count, int divisor) {
  const auto total = static_cast<uint32_t>(load);
  const auto ranks = static_cast<uint32_t>(rank_count);
  const uint32_t margin = greater(total / static_cast<uint32_t>(divisor), ranks - 1);
  return static_cast<int32_t>(lesser(total, (total + margin) / ranks));
}

// Adds replicas to a plan that has none. `token_count` is the sum of the load. `FastRanks` holds
// 32-bit keys; loads that are too large for those get the same result from 64-bit keys in memory.
template <class FastRanks, class Lanes>
TRIMTAB_SHARED void spill(Lanes lanes, const PlanDraft& plan, int64_t token_count, Prices prices,
                          std::byte* scratch) {
  const Topology& topology = plan.topology;
  if (topology.spare_slots() == 0) return;
  // Beside so many tokens prices are negligible, and sums would overflow.
  const int64_t markup = int64_t{prices.tile - 1 + prices.slot} * (topology.experts() + 1);
  if (token_count + markup + 3 * int64_t{prices.copy} + prices.arrival > kMaxRoutes) prices = {};

  auto* rank_loads = reinterpret_cast<int32_t*>(scratch);
  std::byte* domain_scratch = scratch + sizeof(int64_t) * topology.ranks();
  lanes.for_each(topology.ranks(), [=](int rank) {
    const int32_t* tokens = plan.slot_tokens + rank * topology.slots();
    int32_t load = 0;
    for (int slot = 0; slot < topology.home_slots(); ++slot) load += prices.of(tokens[slot]);
    rank_loads[rank] = load;
  });
  const auto get_domain = [&](int first) {
    return RankRange{first, lesser(first + topology.domain_size(), topology.ranks())};
  };

  // Every rank waits for the busiest domain, so the others need no replica to be faster than it.
  int32_t target = 0;
  int64_t total_load = 0;
  for (int first = 0; first < topology.ranks(); first += topology.domain_size()) {
    const int ranks = get_domain(first).size();
    const int64_t load = lanes.sum(ranks, [=](int rank) { return rank_loads[first + rank]; });
    target = greater(target, compute_target_load(load, ranks, kBusiestToleranceDivisor));
    total_load += load;
  }
  target = greater(target, compute_target_load(total_load, topology.ranks(), kToleranceDivisor));
  target = greater(target + (prices.slot + prices.copy + prices.tile) / 2, prices.arrival);

  // If a later domain raises the target, the earlier ones' replicas may be wasted: replan those.
  int end = topology.ranks();
  for (int round = 0; round < (prices == Prices{} ? 1 : 2); ++round) {
    int last_raised = 0;
    for (int first = 0; first < end; first += topology.domain_size()) {
      const RankRange domain = get_domain(first);
      const int32_t unbalanced =
          lanes.max(domain.size(), [=](int rank) { return rank_loads[first + rank]; });
      const auto balance = [&]<class Ranks>(std::type_identity<Ranks>) {
        return DomainSpill<Ranks>(lanes, plan, domain, prices, rank_loads, domain_scratch)
            .balance(unbalanced, target, round > 0);
      };
      const int64_t max_amount =
          int64_t{greater(unbalanced, target)} + prices.tile + prices.slot + prices.copy;
      const int32_t reached = max_amount < 1 << (31 - count_index_bits(topology))
                                  ? balance(std::type_identity<FastRanks>{})
                                  : balance(std::type_identity<MemoryItems<Lanes, int64_t>>{});
      last_raised = reached > target ? first : last_raised;
      target = reached;
    }
    end = last_raised;
  }
}

}  // namespace trimtab
