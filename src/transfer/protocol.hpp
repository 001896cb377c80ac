#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lanes/shared.hpp"
#include "route/row_math.hpp"
#include "transfer/abort_word.hpp"
#include "transfer/relay.hpp"
#include "trimtab/fault.hpp"
#include "trimtab/window.hpp"

namespace trimtab {

// The signalling of every mover. An *engine* carries out its operations in order:
//
//   bool wait(Expectation)       false if it gave up, which ends the transfer
//   signal(flag, value)          after all earlier operations, and publishing their writes
//   copy(to, from, bytes)
//   add(GradientSum)
//
// A transfer has numbered *stages*, and a wait is always for a signal of an earlier stage. So no
// cycle of waits can form, and one thread can drive many ranks stage by stage.

// Flags carry the transfer's epoch over a chunk count or a tag.
constexpr uint64_t stamp(uint64_t epoch, int detail) {
  return epoch << 16U | static_cast<uint64_t>(detail);
}

struct Expectation {
  uint64_t* flag = nullptr;
  uint64_t at_least = 0;
  uint64_t exactly = 0;  // if set, any other value of the same epoch shows a peer out of step
  int peer = 0;
  Phase phase = Phase::kLoadExchange;

  constexpr bool in_step(uint64_t seen) const {
    return exactly == 0 || seen == exactly || seen >> 16U != exactly >> 16U;
  }
};

// One rank's access to the windows of its domain.
struct Peers {
  WindowLayout layout;
  std::byte* const* windows;
  int rank;
  std::byte* const* flag_windows = windows;  // apart from the slots where the host must reach them

  constexpr std::byte* window(int peer) const { return windows[layout.in_domain(peer)]; }
  TRIMTAB_SHARED uint64_t* flag(int peer, std::size_t offset) const {
    return reinterpret_cast<uint64_t*>(flag_windows[layout.in_domain(peer)] + offset);
  }
  // A part of the copy with physical id `copy`, in the array of slots at `offset`.
  constexpr std::byte* in_slot(std::size_t offset, int part, int copy) const {
    const Topology& topology = layout.topology();
    const std::size_t spare = topology.slot_of(copy) - topology.home_slots();
    return window(topology.rank_of(copy)) + offset + spare * layout.part_bytes(part);
  }
};

// home += each copy's gradient in turn, over `bytes` of a part from `offset`.
struct GradientSum {
  std::byte* home;  // the start of the part
  const int32_t* copies;
  int count;
  int part;
  std::size_t offset;
  std::size_t bytes;

  constexpr const std::byte* source(const Peers& peers, int k) const {
    return peers.in_slot(peers.layout.gradients(part), part, copies[k]) + offset;
  }
  TRIMTAB_SHARED bool aligned(const WindowLayout& layout) const {
    return aligned_to_packs(reinterpret_cast<uintptr_t>(home) | layout.part_bytes(part));
  }
};

// target += source(0), source(1), ..., in fp32.
template <class Lanes, class Source>
TRIMTAB_SHARED void add_in_order(Lanes lanes, Scalar scalar, std::byte* target, std::size_t bytes,
                                 bool aligned, int sources, Source source) {
  with_scalar(scalar, [&]<class T>(T) {
    const auto term_at = [&](int k) {
      return Term<T>{reinterpret_cast<const T*>(k == 0 ? target : source(k - 1)), 1.0F};
    };
    const RowShape shape{.width = static_cast<int64_t>(bytes / sizeof(T)), .aligned = aligned};
    sum_terms(lanes, shape, sources + 1, term_at, reinterpret_cast<T*>(target));
  });
}

template <class Lanes>
TRIMTAB_SHARED void add_gradients(Lanes lanes, const Peers& peers, const GradientSum& sum) {
  add_in_order(lanes, peers.layout.gradient_type(sum.part), sum.home + sum.offset, sum.bytes,
               sum.aligned(peers.layout), sum.count, [&](int k) { return sum.source(peers, k); });
}

// Stage 0 of the load exchange, for one peer.
template <class Engine>
TRIMTAB_SHARED void post_report(Engine& engine, const Peers& peers, uint64_t exchange, int peer,
                                const int32_t* report) {
  const std::size_t bytes = sizeof(int32_t) * report_words(peers.layout.topology());
  engine.copy(peers.window(peer) + peers.layout.reports(exchange) + peers.rank * bytes,
              reinterpret_cast<const std::byte*>(report), bytes);
  engine.signal(peers.flag(peer, peers.layout.reported_flag(peers.rank)), exchange);
}

// Stage 1.
template <class Engine>
TRIMTAB_SHARED bool await_report(Engine& engine, const Peers& peers, uint64_t exchange, int peer) {
  return engine.wait({.flag = peers.flag(peers.rank, peers.layout.reported_flag(peer)),
                      .at_least = exchange,
                      .peer = peer,
                      .phase = Phase::kLoadExchange});
}

// As many chunks as keep each at least `chunk_bytes`, below which its signals would cost too much.
constexpr int most_chunks(const WindowLayout& layout, std::size_t chunk_bytes) {
  std::size_t bytes = 0;
  for (int part = 0; part < layout.parts(); ++part) bytes += layout.part_bytes(part);
  return static_cast<int>(
      lesser<std::size_t>(ceil_div(bytes, chunk_bytes * layout.channels()), kMostChunks));
}

template <class Home>
inline constexpr Phase kPhaseOf =
    std::is_same_v<Home, HomeWeights> ? Phase::kWeightCopy : Phase::kGradientReturn;

// One channel of one transfer.
class Transfer {
 public:
  // `chunk_limit` is the same on all ranks.
  TRIMTAB_SHARED Transfer(const Peers& peers, const ScheduleView& schedule, uint64_t epoch,
                          uint16_t tag, int channel, int chunk_limit)
      : peers_(peers),
        schedule_(schedule),
        epoch_(epoch),
        tag_(tag),
        channel_(channel),
        // A relay of n copies takes (chunks + n - 1) / chunks of the time of one.
        chunks_(lesser(greater(8 * (schedule.longest_relay - 1), 1), chunk_limit)) {}

  // These run the given stages, and return whether they got to the end of them.

  template <class Engine>
  TRIMTAB_SHARED bool run(Engine& engine, const HomeWeights& weights, Stages stages = {}) const {
    for (int stage = stages.begin; stage < lesser(stages.end, weight_stages()); ++stage) {
      if (!move_weights(engine, weights, stage)) return false;
    }
    return true;
  }

  template <class Engine>
  TRIMTAB_SHARED bool run(Engine& engine, const HomeGradients& gradients,
                          Stages stages = {}) const {
    for (int stage = stages.begin; stage < lesser(stages.end, kGradientStages); ++stage) {
      if (!return_gradients(engine, gradients, stage)) return false;
    }
    return true;
  }

  // A transfer's last stage only waits for what this rank receives.
  constexpr int count_stages(const HomeWeights& /*weights*/) const { return weight_stages(); }
  static constexpr int count_stages(const HomeGradients& /*gradients*/) { return kGradientStages; }

  // Fills this channel's stripe of every local expert's gradient with NaN.
  template <class Lanes>
  TRIMTAB_SHARED void invalidate(Lanes lanes, const HomeGradients& gradients) const {
    for (int slot = 0; slot < layout().topology().home_slots(); ++slot) {
      if (schedule_.links[slot].home < 0) continue;
      for_each_range(
          channel_, layout().channels(), [&](int part, std::size_t offset, std::size_t bytes) {
            if (gradients[part] != nullptr)
              fill_nan(lanes, gradients[part] + slot * layout().part_bytes(part) + offset, bytes);
          });
    }
  }

 private:
  // Offer, collect, and wait to have been collected.
  static constexpr int kGradientStages = 3;

  // Release, then the waves in which chunk c leaves the holder at depth d in wave c + d, then
  // arrival.
  constexpr int weight_stages() const { return chunks_ + schedule_.longest_relay + 1; }

  template <class Engine>
  TRIMTAB_SHARED bool move_weights(Engine& engine, const HomeWeights& weights, int stage) const {
    if (stage == 0) {
      return for_each_borrowed([&](int copy, const Link& link) {
        signal(engine, link.from, layout().released_flag(channel_, copy), tag_);
        return true;
      });
    }
    if (stage == weight_stages() - 1) {
      return for_each_borrowed(
          [&](int copy, const Link& link) { return await_chunks(engine, copy, link, chunks_); });
    }
    for (int send = 0; send < schedule_.sends; ++send) {
      const int slot = schedule_.send_order[send];
      const int chunk = stage - 1 - schedule_.links[slot].depth;
      if (chunk >= 0 && chunk < chunks_ && !send_chunk(engine, weights, slot, chunk)) return false;
    }
    return true;
  }

  template <class Engine>
  TRIMTAB_SHARED bool return_gradients(Engine& engine, const HomeGradients& gradients,
                                       int stage) const {
    if (stage == 1) {
      for (int slot = 0; slot < layout().topology().home_slots(); ++slot) {
        if (schedule_.links[slot].copies > 0 && !collect(engine, gradients, slot)) return false;
      }
      return true;
    }
    return for_each_borrowed([&](int copy, const Link& link) {
      if (stage > 0)
        return await_tag(engine, layout().taken_flag(channel_, copy), link.home,
                         Phase::kGradientReturn);
      signal(engine, link.home, layout().offered_flag(channel_, copy), tag_);
      return true;
    });
  }

  constexpr const WindowLayout& layout() const { return peers_.layout; }
  constexpr int physical(int slot) const {
    return peers_.rank * layout().topology().slots() + slot;
  }

  template <class Visit>
  TRIMTAB_SHARED bool for_each_borrowed(Visit visit) const {
    for (int slot = layout().topology().home_slots(); slot < layout().topology().slots(); ++slot) {
      if (schedule_.links[slot].from >= 0 && !visit(physical(slot), schedule_.links[slot]))
        return false;
    }
    return true;
  }

  // Lays the parts end to end, cuts them into `pieces`, and calls visit(part, offset, bytes) for
  // one.
  template <class Visit>
  TRIMTAB_SHARED void for_each_range(int piece, int pieces, Visit visit) const {
    constexpr std::size_t kStep = WindowLayout::kAlignment;
    std::size_t total = 0;
    for (int part = 0; part < layout().parts(); ++part)
      total += round_up(layout().part_bytes(part), kStep);
    const std::size_t length = round_up(ceil_div<std::size_t>(total, pieces), kStep);
    std::size_t start = 0;
    for (int part = 0; part < layout().parts(); ++part) {
      const std::size_t begin = greater(piece * length, start);
      const std::size_t end = lesser((piece + 1) * length, start + layout().part_bytes(part));
      if (begin < end) visit(part, begin - start, end - begin);
      start += round_up(layout().part_bytes(part), kStep);
    }
  }

  template <class Engine>
  TRIMTAB_SHARED void signal(Engine& engine, int to_slot, std::size_t flag, int detail) const {
    engine.signal(peers_.flag(layout().topology().rank_of(to_slot), flag), stamp(epoch_, detail));
  }

  template <class Engine>
  TRIMTAB_SHARED bool await_tag(Engine& engine, std::size_t flag, int from_slot,
                                Phase phase) const {
    return engine.wait({.flag = peers_.flag(peers_.rank, flag),
                        .at_least = stamp(epoch_, 0),
                        .exactly = stamp(epoch_, tag_),
                        .peer = layout().topology().rank_of(from_slot),
                        .phase = phase});
  }

  template <class Engine>
  TRIMTAB_SHARED bool await_chunks(Engine& engine, int copy, const Link& link, int chunks) const {
    return engine.wait({.flag = peers_.flag(peers_.rank, layout().landed_flag(channel_, copy)),
                        .at_least = stamp(epoch_, chunks),
                        .peer = layout().topology().rank_of(link.from),
                        .phase = Phase::kWeightCopy});
  }

  template <class Engine>
  TRIMTAB_SHARED bool send_chunk(Engine& engine, const HomeWeights& weights, int slot,
                                 int chunk) const {
    const Link& link = schedule_.links[slot];
    const bool relayed = link.from >= 0;
    if (chunk == 0 && !await_tag(engine, layout().released_flag(channel_, link.to), link.to,
                                 Phase::kWeightCopy)) {
      return false;
    }
    if (relayed && !await_chunks(engine, physical(slot), link, chunk + 1)) return false;
    for_each_range(
        channel_ * chunks_ + chunk, layout().channels() * chunks_,
        [&](int part, std::size_t offset, std::size_t bytes) {
          const std::size_t slots = layout().weights(part);
          const std::byte* from = relayed ? peers_.in_slot(slots, part, physical(slot))
                                          : weights[part] + slot * layout().part_bytes(part);
          engine.copy(peers_.in_slot(slots, part, link.to) + offset, from + offset, bytes);
        });
    signal(engine, link.to, layout().landed_flag(channel_, link.to), chunk + 1);
    return true;
  }

  template <class Engine>
  TRIMTAB_SHARED bool collect(Engine& engine, const HomeGradients& gradients, int slot) const {
    const int32_t* copies = schedule_.copies + schedule_.copy_begin[slot];
    const int count = schedule_.links[slot].copies;
    for (int i = 0; i < count; ++i) {
      if (!await_tag(engine, layout().offered_flag(channel_, copies[i]), copies[i],
                     Phase::kGradientReturn))
        return false;
    }
    for_each_range(channel_, layout().channels(),
                   [&](int part, std::size_t offset, std::size_t bytes) {
                     if (gradients[part] == nullptr) return;
                     engine.add({.home = gradients[part] + slot * layout().part_bytes(part),
                                 .copies = copies,
                                 .count = count,
                                 .part = part,
                                 .offset = offset,
                                 .bytes = bytes});
                   });
    for (int i = 0; i < count; ++i)
      signal(engine, copies[i], layout().taken_flag(channel_, copies[i]), tag_);
    return true;
  }

  const Peers& peers_;
  ScheduleView schedule_;
  uint64_t epoch_;
  uint16_t tag_;
  int channel_;
  int chunks_;
};

}  // namespace trimtab
