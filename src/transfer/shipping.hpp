#pragma once

#include <vector>

#include "support/errors.hpp"
#include "transfer/checks.hpp"
#include "transfer/protocol.hpp"

namespace trimtab {

// The second phase of a two-phase dispatch, as a transfer that any engine can run. In either
// direction the holder says that its window is ready, and the owner copies.
class Shipping {
 public:
  Shipping(const WindowLayout& layout, const Plan& plan, int rank, const Shipment& shipment)
      : parcels_(parcels_of(plan, rank)), shipment_(shipment) {
    const Topology& topology = layout.topology();
    check_plan(layout, plan);
    if (!plan.only_lends()) refuse("a shipment needs a plan that keeps experts in their domains");
    check_range("a shipment's window: parts", layout.parts(), 2, 2);
    std::size_t owned = 0;
    for (const Parcel& parcel : parcels_) {
      const std::size_t room = topology.spare_slots() * layout.part_bytes(shipment.back ? 1 : 0);
      if ((parcel.holder_row + parcel.rows) * shipment.row_bytes > room)
        refuse("a shipment of ", parcel.holder_row + parcel.rows, " rows does not fit its window");
      owned += topology.rank_of(parcel.loan.home) == rank ? parcel.rows * shipment.row_bytes : 0;
    }
    check_size("the bytes of a shipment", shipment.rows.size(), owned);
  }

  static constexpr int kStageCount = 3;

  template <class Engine>
  bool run(Engine& engine, const Peers& peers, uint64_t epoch, uint16_t tag,
           Stages stages = {}) const {
    const WindowLayout& layout = peers.layout;
    const auto await = [&](std::size_t flag, int peer) {
      return engine.wait({.flag = peers.flag(peers.rank, flag),
                          .at_least = stamp(epoch, 0),
                          .exactly = stamp(epoch, tag),
                          .peer = peer,
                          .phase = Phase::kTokenCopy});
    };
    for (int stage = stages.begin; stage < lesser(stages.end, kStageCount); ++stage) {
      for (const Parcel& parcel : parcels_) {
        const int owner = layout.topology().rank_of(parcel.loan.home);
        const int holder = layout.topology().rank_of(parcel.loan.copy);
        const std::size_t ready = layout.released_flag(0, parcel.loan.copy);
        const std::size_t done = layout.landed_flag(0, parcel.loan.copy);
        if (peers.rank != (stage == 1 ? owner : holder)) continue;
        if (stage == 0) {
          engine.signal(peers.flag(owner, ready), stamp(epoch, tag));
        } else if (!(stage == 1 ? await(ready, holder) : await(done, owner))) {
          return false;
        } else if (stage == 1) {
          copy(engine, parcel, peers.window(holder) + layout.weights(shipment_.back ? 1 : 0));
          engine.signal(peers.flag(holder, done), stamp(epoch, tag));
        }
      }
    }
    return true;
  }

 private:
  template <class Engine>
  void copy(Engine& engine, const Parcel& parcel, std::byte* staging) const {
    std::byte* near = shipment_.rows.data() + parcel.owner_row * shipment_.row_bytes;
    std::byte* far = staging + parcel.holder_row * shipment_.row_bytes;
    if (parcel.rows == 0) return;
    engine.copy(shipment_.back ? near : far, shipment_.back ? far : near,
                parcel.rows * shipment_.row_bytes);
  }

  std::vector<Parcel> parcels_;
  Shipment shipment_;
};

}  // namespace trimtab
