#pragma once

#include <cstdint>
#include <vector>

#include "place/bins.hpp"
#include "place/demand.hpp"
#include "place/ranking.hpp"
#include "place/sharing.hpp"

namespace trimtab {

// Items to put in bins. Slots beyond one for each item hold copies.
struct Problem {
  Demand demand;
  Bins bins;
  Sharing sharing;
  // Later items are weightless, and stand for empty slots.
  int real_items = 0;
  // Where items are now. Empty if nowhere.
  Slots current;
};

// Items in slots, with the sums that price a change. Its cost is the expected sum, over bins, of
// the squared distance from their fair shares.
class Packing {
 public:
  Packing(const Problem& problem, const Slots& slots);

  const Slots& slots() const { return item_; }
  int item(int slot) const { return item_[slot]; }
  int32_t load(int slot) const { return load_[slot]; }
  int copies(int item) const { return copies_[item]; }
  bool holds(int bin, int item) const;
  // False if a bin would then hold an item twice.
  bool may_swap(int first, int second) const;
  template <class Visit>
  void for_each_holder(int item, Visit visit) const {
    for (int slot = first_holder_[item]; slot >= 0; slot = next_holder_[slot]) visit(slot);
  }
  // A bin's mean load beyond its fair share.
  int32_t excess(int bin) const { return excess_[bin]; }
  // The real items that are in bins which did not hold them in `Problem::current`.
  int moves() const { return moves_; }

  int64_t cost() const;
  int64_t cost_of(int bin) const;
  int32_t peak_excess() const;
  // The costliest bin of those with a 1 in `eligible`, or -1.
  int worst_bin(const std::vector<int32_t>& eligible) const;

  // Gives a slot to another item; both items' routes are shared anew.
  void assign(int slot, int item);
  void swap(int first, int second);

  struct Swap {
    int first = -1;
    int second = -1;
    int64_t merit = 0;
  };
  // The best swap of a slot of `bin` whose merit is below `limit`, and that adds at most
  // `spare_moves`. It assumes that copies keep their shares.
  Swap best_swap(int bin, int spare_moves, int64_t limit) const;

 private:
  // Shares are in these parts of an item's routes.
  static constexpr int32_t kWholeShare = 1 << 14;

  void link(int slot, int item);
  void unlink(int slot);
  void share_out(int item);
  template <class Visit>
  void for_each_share(int item, Visit visit);
  void refresh(int bin);
  void carry(int slot, int32_t share, int32_t load);
  int64_t* pull_of(int bin) { return &pull_[bin * copies_.size()]; }
  const int64_t* pull_of(int bin) const { return &pull_[bin * copies_.size()]; }
  template <class Lanes, class Fall>
  Swap steepest_swap(Lanes lanes, int bin, int spare_moves, int32_t bound, Fall fall) const;
  Swap best_level_swap(int bin, int spare_moves, int64_t limit) const;
  Swap best_cancelling_swap(int bin, int spare_moves, int64_t limit) const;

  const Problem* problem_;
  Ranking ranking_;
  // [slots]
  Slots item_;
  std::vector<int32_t> next_holder_;  // the next higher slot with the same item
  std::vector<int32_t> share_;
  std::vector<int32_t> load_;
  std::vector<int32_t> rest_;     // its bin's excess without it
  std::vector<int32_t> settled_;  // 1 if leaving its bin would be one more move
  // [items]
  std::vector<int32_t> first_holder_;
  std::vector<int32_t> copies_;
  std::vector<int64_t> chance_cost_;  // of an engine's random choice among the copies
  // [bins]
  std::vector<int32_t> excess_;
  // [bins, items]: the covariance of each bin's load with each item's
  std::vector<int64_t> pull_;
  int moves_ = 0;
};

}  // namespace trimtab
