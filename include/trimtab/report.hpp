#pragma once

#include <cstdint>
#include <span>

#include "trimtab/fault.hpp"
#include "trimtab/load.hpp"
#include "trimtab/topology.hpp"

namespace trimtab {

/// What ranks must agree on before they plan together.
struct Call {
  int32_t layer = 0;
  int32_t number = 0;       ///< of this layer's calls
  int32_t layout_hash = 0;  ///< `Planner::layout_hash`
  int32_t gradients = 0;    ///< any code for the backward pass that will follow
  bool bad_input = false;   ///< the caller refused its own input, and tells the others so
};

// A *report* is what a rank contributes to the load exchange: a header, then its row of the load.
// Bad input travels in the header, so that every rank raises and none is left waiting.
inline constexpr int kReportHeaderWords = 8;

/// Whole 16-byte units, so that any mover can copy it. It has room for one count per rank too, so
/// that the same exchange can carry the token counts of `sort_by_rank`.
constexpr int report_words(const Topology& topology) {
  const int counts = topology.experts() > topology.ranks() ? topology.experts() : topology.ranks();
  return kReportHeaderWords + (counts + 3) / 4 * 4;
}

/// Counts `ids` into `report`. An id out of range is recorded, not thrown.
template <Index Id>
void write_report(const Topology& topology, const Call& call, std::span<const Id> ids,
                  std::span<int32_t> report);

/// The first fault in all ranks' reports [ranks, report_words].
Fault find_fault(const Topology& topology, std::span<const int32_t> reports);

constexpr Load<int32_t> load_in(const Topology& topology, const int32_t* reports) {
  return {.counts = reports + kReportHeaderWords,
          .ranks = topology.ranks(),
          .experts = topology.experts(),
          .row_stride = report_words(topology)};
}

}  // namespace trimtab
