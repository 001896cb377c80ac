// A pass is: permute, dispatch, resident experts, fetched experts, combine. Ranks meet at each
// all-to-all, so each stretch takes as long as its slowest rank.

#include "simulate/estimate.hpp"

#include <algorithm>
#include <cmath>

#include "simulate/units.hpp"
#include "support/errors.hpp"

namespace trimtab {
namespace {

using Ranks = std::span<const RankCensus>;

// The seconds for one item to cross each kind of link.
struct Links {
  double domain;
  double network;
  double host;

  double seconds(const Crossing& items) const {
    return std::max({std::max(items.domain_in, items.domain_out) * domain,
                     std::max(items.network_in, items.network_out) * network,
                     items.host_in * host});
  }
};

template <class Value>
double most(Ranks ranks, Value value) {
  double largest = 0;
  for (const RankCensus& rank : ranks) largest = std::max(largest, value(rank));
  return largest;
}

template <class Value>
double total(Ranks ranks, Value value) {
  double sum = 0;
  for (const RankCensus& rank : ranks) sum += value(rank);
  return sum;
}

void add_times(Ranks ranks, int longest_relay, const CostModel& model, const Method& method,
               Estimate& result) {
  const Hardware& hardware = model.hardware();
  const ExpertShape& shape = model.shape();
  // Relays cut an expert into eight chunks for each further hop.
  const double relay = longest_relay > 1 ? 1 + std::max(1.0 / 8, (longest_relay - 1.0) / 32) : 1;
  const Links for_tokens{seconds_for(shape.token_bytes, hardware.link_gb_s),
                         seconds_for(shape.token_bytes, hardware.network_gb_s), 0};
  const Links for_experts{model.copy_in_domain() * relay,
                          seconds_for(shape.bytes, hardware.network_gb_s),
                          seconds_for(shape.bytes, hardware.host_gb_s)};
  const auto work = [&](const Compute& part) {
    return part.rows * model.compute_route() + part.slots * model.active_slot();
  };
  const auto all_work = [&](const RankCensus& rank) {
    return work(rank.resident) + work(rank.fetched);
  };

  double dispatch = 0;
  double moving = 0;
  double forwarding = 0;
  double sending = 0;
  double slowest = 0;
  for (const RankCensus& rank : ranks) {
    dispatch = std::max(dispatch, for_tokens.seconds(rank.tokens));
    moving = std::max(moving, for_experts.seconds(rank.experts));
    forwarding = std::max(forwarding, rank.forwarded);
    sending = std::max(sending, rank.sent * model.send_route());
    slowest = std::max(slowest, all_work(rank));
  }
  forwarding *= seconds_for(shape.token_bytes, hardware.copy_gb_s);

  const double lead = slowest - total(ranks, all_work) / static_cast<double>(ranks.size());
  // What copies can hide behind, besides their holders' resident experts.
  const double head_start =
      (method.two_phase ? -forwarding : dispatch) + (method.ahead ? slowest : 0);
  const auto experts_pass = [&](double scale, double idle_slot) {
    const double computing = most(ranks, [&](const RankCensus& rank) {
      double ready = scale * work(rank.resident) + rank.idle_slots * idle_slot;
      if (hardware.copies_overlap && rank.fetched.slots > 0) {
        const double landing = std::max(for_experts.seconds(rank.experts),
                                        for_experts.seconds(ranks[rank.feeder].experts));
        ready = std::max(ready, landing - head_start);
      }
      return ready + scale * work(rank.fetched);
    });
    return computing - hardware.idle_boost * scale * lead + forwarding +
           (hardware.copies_overlap ? 0 : moving + forwarding) +
           (moving > 0 ? from_us(hardware.copy_us) : 0);
  };
  result.all_to_all = 2 * dispatch;
  result.forward_experts = experts_pass(1, 0);
  result.gemm_straggler = lead;
  result.seconds = from_us(hardware.pass_us) + sending + result.all_to_all + result.forward_experts;
  if (!model.training()) return;

  const double returning =
      hardware.copies_overlap
          ? std::max(moving - dispatch - (method.ahead ? kBackwardWork * slowest : 0), 0.0)
          : kReturnWork * moving;
  result.backward_experts = experts_pass(kBackwardWork, model.active_slot()) + returning;
  result.gemm_straggler *= 1 + kBackwardWork;
  result.seconds += from_us(hardware.pass_us) + kBackwardWork * sending + result.all_to_all +
                    result.backward_experts;
}

double ideal_seconds(double routes, const Topology& topology, const CostModel& model) {
  const double ranks = topology.ranks();
  const double share = routes / ranks;
  const double slots = std::min<double>(topology.home_slots(), std::ceil(share));
  const double near = share * (topology.domain_size() - 1) / ranks;
  const double far = share * (ranks - topology.domain_size()) / ranks;
  const double tile = model.hardware().tile_rows;
  const RankCensus rank{
      .sent = share,
      .resident = {.rows = slots * tile * std::ceil(share / std::max(slots, 1.0) / tile),
                   .slots = slots},
      .fetched = {},
      .idle_slots = topology.home_slots() - slots,
      .tokens = {.domain_in = near, .network_in = far},
      .experts = {}};
  Estimate result;
  add_times({&rank, 1}, 0, model, {}, result);
  return result.seconds;
}

}  // namespace

Estimate estimate(const Census& census, const Topology& topology, const CostModel& model,
                  const Method& method) {
  const auto expert_bytes = static_cast<double>(model.shape().bytes);
  const auto token_bytes = static_cast<double>(model.shape().token_bytes);
  const auto kept_bytes = token_bytes + static_cast<double>(model.shape().inner_bytes);
  Estimate result{.copies = static_cast<double>(census.copies()),
                  .busiest_link_bytes = static_cast<double>(census.busiest_link()) * token_bytes};
  // Tokens go out and back in each pass. Weights go out in each, and gradients come back once.
  const double token_trips = model.training() ? 4 : 2;
  const double expert_trips = model.training() ? 3 : 1;
  double fullest = 0;
  for (const RankCensus& rank : census.ranks()) {
    const Crossing& experts = rank.experts;
    result.routes += rank.computed;
    fullest = std::max(fullest, rank.computed);
    result.bytes_moved +=
        (experts.domain_in + experts.network_in + experts.host_in) * expert_trips * expert_bytes;
    result.cross_node_bytes += rank.tokens.network_in * token_trips * token_bytes +
                               experts.network_in * expert_trips * expert_bytes;
    result.activation_bytes = std::max(result.activation_bytes, rank.computed * kept_bytes);
  }
  const double mean = result.routes / topology.ranks();
  result.imbalance = mean > 0 ? fullest / mean : 1;
  result.token_straggler = fullest - mean;
  add_times(census.ranks(), census.longest_relay(), model, method, result);
  result.ideal_seconds = ideal_seconds(result.routes, topology, model);
  return result;
}

Estimate estimate(const Plan& plan, const CostModel& model, const Method& method,
                  std::span<const int32_t> held) {
  if (!held.empty()) check_size("held", held.size(), plan.topology().physical_slots());
  Census census;
  census.take_load(view_of(plan));
  census.take_plan(view_of(plan), method, held, model.hardware().tile_rows);
  return estimate(census, plan.topology(), model, method);
}

int64_t slot_bytes(const Topology& topology, const CostModel& model, const Method& method) {
  const int slots =
      method.source == Method::Source::kLoans ? topology.spare_slots() : topology.slots();
  return model.shape().bytes * slots * (model.training() ? 2 : 1) * (method.ahead ? 2 : 1);
}

}  // namespace trimtab
