#include "trimtab/planner.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "lanes/cpu_lanes.hpp"
#include "plan/stages.hpp"
#include "plan/strategy.hpp"
#include "support/errors.hpp"

namespace trimtab {
namespace {

using enum Method::Source;

struct Entry {
  std::string_view name;
  decltype(&plain_strategy) strategy;
  Method method{};
  int spare_slots = 0;
};

// In the order of `Policy`.
constexpr std::array kPolicies = std::to_array<Entry>({
    {"none", plain_strategy},
    {"spill", plain_strategy},
    {"forecast", forecast_strategy, {.source = kHomes, .ahead = true}},
    {"ultraep", ultraep_strategy, {}, 2},
    {"feplb", feplb_strategy, {.two_phase = true}, 8},
    {"laer", laer_strategy, {.source = kShards, .ahead = true}},
    {"foremoe", foremoe_strategy, {.source = kHomes}, 2},
    {"eplb", eplb_strategy, {.source = kHomes, .ahead = true}},
});

constexpr auto kPolicyNames = [] {
  std::array<std::string_view, kPolicies.size()> names;
  std::ranges::transform(kPolicies, names.begin(), &Entry::name);
  return names;
}();

const Entry& entry_of(Policy policy) { return kPolicies.at(static_cast<std::size_t>(policy)); }

// `seen` is [experts], and is overwritten.
void check_layout(const Topology& topology, std::span<const int32_t> layout,
                  std::span<int32_t> seen) {
  check_size("plan: layout", layout.size(), topology.physical_slots());
  std::ranges::fill(seen, 0);
  for (const int expert : layout) {
    if (expert < -1 || expert >= topology.experts())
      refuse("plan: the layout has expert ", expert, ", expected -1 to ", topology.experts() - 1);
    if (expert >= 0) seen[expert] = 1;
  }
  if (const auto absent = std::ranges::find(seen, 0); absent != seen.end())
    refuse("plan: the layout has no slot for expert ", absent - seen.begin());
}

std::vector<int32_t> lay_out(const Topology& topology, std::span<const int32_t> home) {
  check_size("Planner: home", home.size(), topology.experts());
  std::vector<int32_t> layout(topology.physical_slots() + topology.experts(), -1);
  std::vector<int> used(topology.ranks());
  for (int expert = 0; expert < topology.experts(); ++expert) {
    const int rank = home[expert];
    if (rank < 0 || rank >= topology.ranks()) {
      refuse("Planner: home[", expert, "] is ", rank, ", expected 0 to ", topology.ranks() - 1);
    }
    if (used[rank] == topology.home_slots()) {
      refuse("Planner: home puts ", std::ranges::count(home, rank), " experts on rank ", rank,
             ", which has ", topology.home_slots(), " home slots");
    }
    const int slot = rank * topology.slots() + used[rank]++;
    layout[slot] = expert;
    layout[topology.physical_slots() + expert] = slot;
  }
  return layout;
}

Prices checked(const Prices& prices) {
  check_range("Prices: tile", prices.tile, 1, Prices::kMostPerSlot);
  if (!std::has_single_bit(static_cast<uint32_t>(prices.tile)))
    refuse("Prices: tile is ", prices.tile, ", expected a power of two");
  check_range("Prices: slot", prices.slot, 0, Prices::kMostPerSlot);
  for (const int32_t price : {prices.copy, prices.arrival, prices.least_gain})
    check_range("Prices: a copy's price", price, 0, Prices::kMostPerCopy);
  return prices;
}

// FNV-1a, since std::hash may differ between the builds on two hosts.
int32_t hash_of(const Topology& topology, Policy policy, const Prices& prices,
                std::span<const int32_t> layout) {
  uint32_t hash = 2166136261U;
  const auto mix = [&](int32_t word) { hash = (hash ^ static_cast<uint32_t>(word)) * 16777619U; };
  std::ranges::for_each(layout, mix);
  std::ranges::for_each(
      std::array{prices.tile, prices.slot, prices.copy, prices.arrival, prices.least_gain}, mix);
  mix(topology.domain_size());
  mix(static_cast<int32_t>(policy));
  return static_cast<int32_t>(hash >> 1U);
}

template <class Count>
[[noreturn]] void explain_refusal(const Load<Count>& load) {
  int64_t total = 0;
  for (int source = 0; source < load.ranks; ++source) {
    for (int expert = 0; expert < load.experts; ++expert) {
      const int64_t count = load(source, expert);
      if (count < 0) refuse("plan: load[", source, ", ", expert, "] is negative: ", count);
      if (count > kMaxRoutes) {
        refuse<std::overflow_error>("plan: load[", source, ", ", expert, "] is ", count,
                                    ", over the limit of ", kMaxRoutes, " routes");
      }
      total += count;
    }
  }
  refuse<std::overflow_error>("plan: the load has ", total, " routes, over the limit of ",
                              kMaxRoutes);
}

}  // namespace

std::span<const std::string_view> policy_names() { return kPolicyNames; }

std::string_view name_of(Policy policy) {
  return kPolicyNames.at(static_cast<std::size_t>(policy));
}

Policy policy_named(std::string_view name) {
  std::string known;
  for (std::size_t i = 0; i < kPolicyNames.size(); ++i) {
    if (kPolicyNames[i] == name) return static_cast<Policy>(i);
    known += concat(i > 0 ? ", " : "", kPolicyNames[i]);
  }
  refuse("unknown policy '", name, "'; choose from ", known);
}

Method method_of(Policy policy) { return entry_of(policy).method; }

Topology usual_topology(Policy policy, int ranks, int experts, std::optional<int> domain_size) {
  const bool lends = method_of(policy).source == kLoans;
  const int usual = Topology(ranks, experts, {}, lends ? domain_size : std::nullopt).spare_slots();
  const bool idle = policy == Policy::kNone || usual == 0;
  return {ranks, experts, idle ? 0 : std::max(usual, entry_of(policy).spare_slots), domain_size};
}

int warm_up_calls(Policy policy) { return method_of(policy).ahead ? kCallsBeforeFirstLayout : 0; }

Planner::Planner(const Topology& topology, Policy policy, std::span<const int32_t> home,
                 const Prices& prices)
    : topology_(topology),
      policy_(policy),
      prices_(checked(prices)),
      home_(home.empty() ? block_homes(topology) : std::vector(home.begin(), home.end())),
      home_words_(lay_out(topology, home_)),
      scratch_(topology.experts()),
      spill_scratch_(get_spill_scratch_bytes(topology)),
      layout_hash_(hash_of(topology, policy, prices, home_words_)),
      strategy_(entry_of(policy).strategy(topology, home_layout())) {}

Planner::Planner(Planner&&) noexcept = default;
Planner& Planner::operator=(Planner&&) noexcept = default;
Planner::~Planner() = default;

std::span<const int32_t> Planner::next_layout() { return strategy_->next_layout(); }

template <Index Count>
void Planner::plan(const Load<Count>& load, Plan& plan, std::span<const int32_t> layout) {
  if (plan.topology() != topology_) refuse("plan: the output was made for another topology");
  if (!layout.empty()) check_layout(topology_, layout, scratch_);
  const bool on_lanes = layout.empty() && plans_on_device(policy_);
  const PlanDraft draft(topology_, plan.words_.get());
  const bool shaped = load.ranks == topology_.ranks() && load.experts == topology_.experts();
  const bool planned = shaped && with_cpu_lanes([&](auto lanes) {
                         if (!accumulate_load(lanes, load, draft)) return false;
                         const int64_t token_count = all_routes(lanes, draft);
                         if (token_count > kMaxRoutes) return false;
                         place_on_owners(lanes, home_words_.data(), draft);
                         assign_all_tokens(lanes, draft);
                         if (on_lanes && policy_ == Policy::kSpill)
                           spill<MemoryItems<CpuLanes, int32_t>>(lanes, draft, token_count, prices_,
                                                                 spill_scratch_.data());
                         if (on_lanes) link_holders(lanes, draft);
                         return true;
                       });
  if (planned && !layout.empty()) strategy_->assign_on(layout, draft);
  if (planned && layout.empty() && !on_lanes) strategy_->assign(draft);
  if (planned) return;

  plan = Plan(topology_);
  if (shaped) explain_refusal(load);
  refuse("plan: load has shape [", load.ranks, ", ", load.experts,
         "], expected [ranks, experts] = [", topology_.ranks(), ", ", topology_.experts(), "]");
}

template void Planner::plan(const Load<int32_t>&, Plan&, std::span<const int32_t>);
template void Planner::plan(const Load<int64_t>&, Plan&, std::span<const int32_t>);

}  // namespace trimtab
