#include "place/greedy.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "lanes/cpu_lanes.hpp"
#include "place/demand.hpp"
#include "place/ranking.hpp"

namespace trimtab {
namespace {

// Orders by amount, and then by lower index.
int64_t key_of(int32_t amount, int index) {
  return (int64_t{amount} + 1) * kMaxPhysicalSlots - 1 - index;
}
int index_of(int64_t key) {
  return kMaxPhysicalSlots - 1 - static_cast<int>(key % kMaxPhysicalSlots);
}

}  // namespace

std::vector<int> count_copies(std::span<const int32_t> load, int slots, int most_copies) {
  const int items = static_cast<int>(load.size());
  std::vector<int> copies(items, 1);
  if (slots == items) return copies;
  std::vector<int64_t> heap(items);
  for (int item = 0; item < items; ++item) heap[item] = key_of(load[item] + 1, item);
  std::ranges::make_heap(heap);
  for (int used = items; used < slots; ++used) {
    std::ranges::pop_heap(heap);
    const int item = index_of(heap.back());
    const int count = ++copies[item];
    heap.back() = key_of(count < most_copies ? load[item] / count + 1 : 0, item);
    std::ranges::push_heap(heap);
  }
  return copies;
}

std::vector<int32_t> fair_shares(std::span<const int32_t> load, const Bins& bins) {
  const int64_t total = std::accumulate(load.begin(), load.end(), int64_t{0});
  const int ranks = std::accumulate(bins.ranks.begin(), bins.ranks.end(), 0);
  std::vector<int32_t> shares;
  shares.reserve(bins.count());
  for (const int count : bins.ranks) shares.push_back(static_cast<int32_t>(total * count / ranks));
  return shares;
}

Slots pack_heaviest_first(std::span<const int32_t> load, std::span<const int> copies,
                          const Bins& bins, bool repeats) {
  std::vector<int64_t> order(load.size());
  for (int item = 0; item < std::ssize(load); ++item)
    order[item] = key_of(load[item] / copies[item], item);
  std::ranges::sort(order, std::greater());

  Slots slots(bins.slots(), -1);
  std::vector<int> next(bins.first_slot);
  std::vector<int32_t> room = fair_shares(load, bins);
  std::vector<int32_t> keys(bins.count());
  std::vector<int> taken;
  const Ranking ranking(bins.count(), 2 * kWholeLoad + 1);
  const auto rank = [&](int bin) {
    keys[bin] = next[bin] < bins.end(bin) ? ranking.key(room[bin] + kWholeLoad + 1, bin) : 0;
  };
  for (int bin = 0; bin < bins.count(); ++bin) rank(bin);

  with_cpu_lanes([&](auto lanes) {
    for (const int64_t entry : order) {
      const int item = index_of(entry);
      taken.clear();
      for (int copy = 0; copy < copies[item]; ++copy) {
        const int32_t best = lanes.max(bins.count(), [&](int bin) { return keys[bin]; });
        if (best == 0) break;
        const int bin = ranking.rank(best);
        slots[next[bin]++] = item;
        room[bin] -= load[item] / copies[item];
        keys[bin] = 0;
        repeats ? rank(bin) : taken.push_back(bin);
      }
      std::ranges::for_each(taken, rank);
    }
  });
  return slots;
}

}  // namespace trimtab
