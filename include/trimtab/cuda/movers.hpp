#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "trimtab/cuda/device.hpp"
#include "trimtab/fault.hpp"
#include "trimtab/plan.hpp"
#include "trimtab/schedule.hpp"
#include "trimtab/window.hpp"

// Both movers take the calls of `HostMover` and run its protocol, on a stream of their own that
// starts after the work already in `stream`. `wait` makes `stream` wait, not the host; keep a
// transfer's buffers until then. A fault is sticky: `poison` then fills its buffer with NaN, and
// `check`, which each call starts with, throws.
namespace trimtab::cuda {

using Ticket = uint64_t;

/// Host-driven. Copy engines push the weights, ordered by stream memory operations; only the sum of
/// the gradients runs on SMs. The flags are in host memory, so that a watchdog thread can see which
/// peer is late and release the stream with no help from the GPU.
class CopyEngineMover {
 public:
  struct Windows {
    std::span<std::byte* const> slots;  ///< in GPU memory
    std::span<std::byte* const> flags;  ///< in host memory; the mover pins their flags
  };

  CopyEngineMover(const WindowLayout& layout, int rank, const Windows& windows,
                  std::chrono::milliseconds timeout, int sms);
  CopyEngineMover(const CopyEngineMover&) = delete;
  CopyEngineMover& operator=(const CopyEngineMover&) = delete;
  CopyEngineMover(CopyEngineMover&&) noexcept;
  CopyEngineMover& operator=(CopyEngineMover&&) noexcept;
  ~CopyEngineMover();

  Ticket move_weights(const Plan& plan, const HomeWeights& weights, uint16_t tag, Stream stream,
                      Stages stages = {});
  Ticket return_gradients(const Plan& plan, const HomeGradients& gradients, uint16_t tag,
                          Stream stream, Stages stages = {});
  Ticket ship(const Plan& plan, const Shipment& shipment, uint16_t tag, Stream stream);
  void wait(Ticket ticket, Stream stream);
  void poison(std::span<std::byte> buffer, Stream stream) const;
  void check() const;

  /// For kernels that follow a `wait`. It can be read, but not raised.
  Alarm alarm() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Device-driven, and capturable in a CUDA graph: kernels read the plan and count their own epochs.
/// Each of the layout's channels takes one SM, and streams tiles through shared memory with TMA on
/// sm_90 and newer.
class TileStreamMover {
 public:
  TileStreamMover(const WindowLayout& layout, int rank, std::span<std::byte* const> windows,
                  std::chrono::milliseconds timeout);
  TileStreamMover(const TileStreamMover&) = delete;
  TileStreamMover& operator=(const TileStreamMover&) = delete;
  TileStreamMover(TileStreamMover&&) noexcept;
  TileStreamMover& operator=(TileStreamMover&&) noexcept;
  ~TileStreamMover();

  /// Gathers all ranks' reports, on `stream` itself and in two stages. Needs a single domain.
  void exchange(std::span<const int32_t> report, std::span<int32_t> reports, Stream stream,
                Stages stages = {});

  /// `plan` is a plan's words in GPU memory.
  Ticket move_weights(const int32_t* plan, const HomeWeights& weights, uint16_t tag, Stream stream,
                      Stages stages = {});
  Ticket return_gradients(const int32_t* plan, const HomeGradients& gradients, uint16_t tag,
                          Stream stream, Stages stages = {});
  void wait(Ticket ticket, Stream stream);
  void poison(std::span<std::byte> buffer, Stream stream) const;
  void check() const;
  void abort(Phase phase, Stream stream);

  Alarm alarm() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace trimtab::cuda
