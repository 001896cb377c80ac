#pragma once

#include <cstddef>
#include <cstdint>

#include "lanes/shared.hpp"

// State that is indexed by item, such as a domain's ranks, for loops whose iterations depend on
// each other. `MemoryItems` keeps it in arrays and `RegisterItems` in the registers of a warp.
// Both provide these operations, where `item` indexes an `Array` and has an `index`:
//
//   allocate_array()         returns an `Array` of one `Value` per item
//   for_each(f)              calls f(item) for each item
//   max(value)               returns the maximum of value(item), if that is at least 0
//   get(array, index)        returns one item's element to every lane
//   set(array, index, value) sets one item's element
//   store_at(array, index, table, value)  sets table[array[index]]
//   update(first, second, f) calls f(item) for the two distinct indices, and possibly for others
//   subtract_and_max(values, count, index, amount, key)  subtracts `amount` from values[index], and
//                            returns the maximum of key(values[i], i) for i below `count`
//
// `max` and `update` may also visit padding items, whose elements start as 0.
namespace trimtab {

template <class Lanes, class T>
class MemoryItems {
 public:
  using Value = T;
  struct Item {
    int index;
  };
  struct Array {
    Value* values;
    constexpr Value& operator[](Item item) const { return values[item.index]; }
  };

  // `scratch` holds `count` elements for each array.
  TRIMTAB_SHARED MemoryItems(Lanes lanes, int count, std::byte* scratch)
      : lanes_(lanes), count_(count), scratch_(reinterpret_cast<Value*>(scratch)) {}

  constexpr Array allocate_array() {
    scratch_ += count_;
    return {scratch_ - count_};
  }

  template <class F>
  TRIMTAB_SHARED void for_each(F f) const {
    lanes_.for_each(count_, [&](int index) { f(Item{index}); });
  }

  template <class F>
  TRIMTAB_SHARED Value max(F value) const {
    return lanes_.template max<Value>(count_, [&](int index) { return value(Item{index}); });
  }

  static constexpr Value get(const Array& array, int index) { return array.values[index]; }

  TRIMTAB_SHARED void set(const Array& array, int index, Value value) const {
    lanes_.once([&] { array.values[index] = value; });
  }

  TRIMTAB_SHARED void store_at(const Array& array, int index, int32_t* table, int32_t value) const {
    lanes_.once([&] { table[array.values[index]] = value; });
  }

  template <class F>
  TRIMTAB_SHARED void update(int first, int second, F f) const {
    lanes_.once([&] {
      f(Item{first});
      f(Item{second});
    });
  }

  template <class Key>
  TRIMTAB_SHARED Value subtract_and_max(int32_t* values, int count, int index, int32_t amount,
                                        Key key) const {
    // Storing last keeps a CPU's vector load from waiting for a scalar store.
    const auto largest = lanes_.template max<Value>(
        count, [&](int i) { return key(values[i] - select(i == index, amount, 0), i); });
    lanes_.once([&] { values[index] -= amount; });
    return largest;
  }

 private:
  Lanes lanes_;
  int count_;
  Value* scratch_;
};

// Lane i holds items i, i + size(), and so on. Only `for_each` branches or has a barrier. Tables
// are in shared memory. In `subtract_and_max`, `count` must not exceed the number of lanes, and
// key(0, i) must fall as i rises.
template <class Lanes, int kItemsPerLane>
class RegisterItems {
 public:
  using Value = int32_t;
  struct Item {
    int index;
    int position;  // among its lane's items
  };
  struct Array {
    int32_t values[kItemsPerLane];
    constexpr int32_t& operator[](Item item) { return values[item.position]; }
  };

  constexpr RegisterItems(Lanes lanes, int count, std::byte* /*scratch*/)
      : lanes_(lanes), count_(count) {}

  static constexpr Array allocate_array() { return {}; }

  template <class F>
  TRIMTAB_SHARED void for_each(F f) const {
    lanes_.threads.sync();
    visit_all([&](Item item) {
      if (item.index < count_) f(item);
    });
    lanes_.threads.sync();
  }

  template <class F>
  TRIMTAB_SHARED int32_t max(F value) const {
    int32_t best = 0;
    visit_all(
        [&](Item item) { best = item.position == 0 ? value(item) : greater(best, value(item)); });
    return lanes_.threads.max(best);
  }

  TRIMTAB_SHARED int32_t get(const Array& array, int index) const {
    return lanes_.threads.shuffle(get_same_position(array, index), index & (lanes_.size() - 1));
  }

  TRIMTAB_SHARED void set(Array& array, int index, int32_t value) const {
    visit_all([&](Item item) { array[item] = select(item.index == index, value, array[item]); });
  }

  TRIMTAB_SHARED void store_at(const Array& array, int index, int32_t* table, int32_t value) const {
    const bool is_owner = lanes_.index() == (index & (lanes_.size() - 1));
    lanes_.threads.store_shared_if(is_owner, table + get_same_position(array, index), value);
  }

  template <class F>
  TRIMTAB_SHARED void update(int /*first*/, int /*second*/, F f) const {
    visit_all(f);
  }

  template <class Key>
  TRIMTAB_SHARED int32_t subtract_and_max(int32_t* values, int count, int index, int32_t amount,
                                          Key key) const {
    const int lane = lanes_.index();
    const int32_t value = (lane < count ? values[lane] : 0) - select(lane == index, amount, 0);
    lanes_.threads.store_shared_if(lane == index, values + lane, value);
    return lanes_.threads.max(key(value, lane));
  }

 private:
  // Returns this lane's element at the position that item `index` has in its own lane.
  TRIMTAB_SHARED int32_t get_same_position(const Array& array, int index) const {
    int32_t value = array.values[0];
    for (int position = 1; position < kItemsPerLane; ++position)
      value = select(index >= position * lanes_.size(), array.values[position], value);
    return value;
  }

  template <class F>
  TRIMTAB_SHARED void visit_all(F f) const {
    TRIMTAB_UNROLL
    for (int position = 0; position < kItemsPerLane; ++position)
      f(Item{lanes_.index() + position * lanes_.size(), position});
  }

  Lanes lanes_;
  int count_;
};

}  // namespace trimtab
