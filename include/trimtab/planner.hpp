#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "trimtab/load.hpp"
#include "trimtab/plan.hpp"
#include "trimtab/prices.hpp"
#include "trimtab/topology.hpp"

namespace trimtab {

enum class Policy : uint8_t {
  kNone,      ///< Every expert computes all its routes at home.
  kSpill,     ///< Overloaded ranks lend parts of their experts within their domain.
  kForecast,  ///< The cancelling placement on recent loads, and exact quotas.
  kUltraEp,   ///< UltraEP's quota planner and its proportional split.
  kFeplb,     ///< FEPLB: whole experts move, after the dispatch.
  kLaer,      ///< LAER-MoE: a layout from the last five loads, and lite routing.
  kForeMoe,   ///< ForeMoE: relocation and replication for each micro-step.
  kEplb,      ///< DeepSeek's EPLB: a new layout from history now and then, and even splits.
};

/// Whether its plans can be made by a kernel.
constexpr bool plans_on_device(Policy policy) {
  return policy == Policy::kNone || policy == Policy::kSpill;
}

/// How experts reach their slots.
struct Method {
  enum class Source : uint8_t {
    kLoans,     ///< Homes stay, and lend to spare slots of their domain, which relay.
    kHomes,     ///< Any slot gets any expert, straight from its home.
    kShards,    ///< Any slot gets any expert, a part from each rank.
    kHostPool,  ///< From host memory, forward only.
  };
  Source source = Source::kLoans;
  bool ahead = false;      ///< The layout is known before gating, so the copies can be too.
  bool two_phase = false;  ///< Tokens go to their experts' homes first, and on from there.
};

/// The way in which a policy runs unless told otherwise.
Method method_of(Policy policy);
/// The calls after which a history policy first has a layout from history; 0 for other policies.
int warm_up_calls(Policy policy);

/// The spare slots that it gets by default: its paper's, if that is more than the topology's own.
Topology usual_topology(Policy policy, int ranks, int experts,
                        std::optional<int> domain_size = std::nullopt);
/// Of the `routes` of one rank's experts, those that stay whatever other ranks have; else 0.
std::vector<int32_t> static_routes(Policy policy, std::span<const int32_t> routes);

class Strategy;

Policy policy_named(std::string_view name);
std::string_view name_of(Policy policy);
std::span<const std::string_view> policy_names();

/// Turns loads into plans. Equal inputs give equal plans on every rank, CPU and GPU.
/// One thread at a time may use a planner.
class Planner {
 public:
  /// `home` gives a rank for each expert; empty means `block_homes`. Only `spill` reads `prices`.
  explicit Planner(const Topology& topology, Policy policy = Policy::kSpill,
                   std::span<const int32_t> home = {}, const Prices& prices = {});
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;
  Planner(Planner&&) noexcept;
  Planner& operator=(Planner&&) noexcept;
  ~Planner();

  /// Overwrites `plan`. It allocates nothing, except for `foremoe` and the history policies.
  /// A refused load leaves `plan` empty, and is not remembered.
  ///
  /// With a `layout` [ranks, slots], only the quotas are planned and nothing is remembered. They
  /// are the best possible, except that `laer` and `eplb` keep their even splits.
  template <Index Count>
  void plan(const Load<Count>& load, Plan& plan, std::span<const int32_t> layout = {});

  template <Index Count>
  Plan plan(const Load<Count>& load, std::span<const int32_t> layout = {}) {
    Plan fresh(topology_, Plan::Unwritten{});
    plan(load, fresh, layout);
    return fresh;
  }

  /// [ranks, slots]: a history policy's layout for the next load, valid until then; else empty.
  std::span<const int32_t> next_layout();

  const Topology& topology() const { return topology_; }
  Policy policy() const { return policy_; }
  const Prices& prices() const { return prices_; }
  /// [experts]: each expert's home rank.
  std::span<const int32_t> home() const { return home_; }
  /// [ranks, slots]: each rank's own experts in rising order, then -1.
  std::span<const int32_t> home_layout() const {
    return home_words().first(topology_.physical_slots());
  }
  /// `home_layout`, then each expert's place in it.
  std::span<const int32_t> home_words() const { return home_words_; }
  /// Differs, but for collisions, between planners that could make different plans.
  int32_t layout_hash() const { return layout_hash_; }

 private:
  Topology topology_;
  Policy policy_;
  Prices prices_;
  std::vector<int32_t> home_;
  std::vector<int32_t> home_words_;
  std::vector<int32_t> scratch_;
  std::vector<std::byte> spill_scratch_;
  int32_t layout_hash_;
  std::unique_ptr<Strategy> strategy_;
};

}  // namespace trimtab
