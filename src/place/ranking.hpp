#pragma once

#include <cstdint>

namespace trimtab {

// Packs an amount and a rank into one word, so that an arg-max is a single max. Ties go to the
// lower rank. Amounts too large to fit lose low bits, which blurs the order but never the sign.
class Ranking {
 public:
  constexpr Ranking(int ranks, int32_t largest_amount) {
    while ((1 << rank_bits_) < ranks) ++rank_bits_;
    while (largest_amount >> dropped_bits_ >= 1 << (30 - rank_bits_)) ++dropped_bits_;
  }

  // Zero unless the amount is positive.
  constexpr int32_t key(int32_t amount, int rank) const {
    return amount > 0 ? (((amount >> dropped_bits_) + 1) << rank_bits_) + (mask() - rank) : 0;
  }
  constexpr int rank(int32_t key) const { return mask() - (key & mask()); }

 private:
  constexpr int mask() const { return (1 << rank_bits_) - 1; }

  int rank_bits_ = 0;
  int dropped_bits_ = 0;
};

}  // namespace trimtab
