#pragma once

#include <cstdint>

#include "lanes/shared.hpp"
#include "route/bin_sort.hpp"
#include "trimtab/topology.hpp"

namespace trimtab {

// `counts` is [ranks, slots] throughout: a sender's split, or a receiver's arrivals.

template <class Lanes>
TRIMTAB_SHARED int32_t most_rows_of_a_rank(Lanes lanes, const Topology& topology,
                                           const int32_t* counts) {
  return lanes.max(topology.ranks(), [&](int rank) {
    int32_t rows = 0;
    for (int slot = 0; slot < topology.slots(); ++slot)
      rows += counts[rank * topology.slots() + slot];
    return rows;
  });
}

// The work of `order_by_slot`: `lay_out` once, then `fill` for each (source, slot) cell.
class ArrivalOrder {
 public:
  // `scratch` is [2, physical slots].
  constexpr ArrivalOrder(const Topology& topology, const int32_t* arrivals, int capacity,
                         int32_t* scratch)
      : topology_(topology),
        arrivals_(arrivals),
        capacity_(capacity),
        first_row_(scratch),
        first_place_(scratch + topology.physical_slots()) {}

  // Returns the most rows from any source.
  template <class Lanes>
  TRIMTAB_SHARED int32_t lay_out(Lanes lanes) const {
    const int ranks = topology_.ranks();
    const auto by_slot = [&](int i) {
      return arrivals_[i % ranks * topology_.slots() + i / ranks];
    };
    lanes.scan(topology_.physical_slots(), by_slot, first_place_);
    return BinGroups::by_rank(topology_, capacity_).lay_out(lanes, arrivals_, first_row_);
  }

  // Writes nothing past `size`, even if the capacity was exceeded.
  template <class Lanes>
  TRIMTAB_SHARED void fill(Lanes lanes, int cell, int32_t* order, int64_t size) const {
    const int ranks = topology_.ranks();
    int64_t place = first_place_[topology_.slot_of(cell) * ranks + topology_.rank_of(cell)];
    if (capacity_ > 0 && topology_.is_spare(cell))
      place += size / 2 - first_place_[topology_.home_slots() * ranks];
    const int32_t row = first_row_[cell];
    lanes.for_each(static_cast<int>(lesser<int64_t>(arrivals_[cell], size - place)),
                   [=](int i) { order[place + i] = row + i; });
  }

 private:
  Topology topology_;
  const int32_t* arrivals_;
  int capacity_;
  int32_t* first_row_;    // [ranks, slots], in the buffer
  int32_t* first_place_;  // [slots, ranks], in the order
};

}  // namespace trimtab
