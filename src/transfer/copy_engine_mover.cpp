#include <algorithm>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "cuda/side_stream.hpp"
#include "support/worker.hpp"
#include "transfer/checks.hpp"
#include "transfer/poison.hpp"
#include "transfer/shipping.hpp"
#include "transfer/stream_engine.hpp"
#include "transfer/watchdog.hpp"
#include "trimtab/cuda/movers.hpp"

namespace trimtab::cuda {
namespace {

// Each chunk costs the host three calls, and the stream a round trip to its flag.
constexpr std::size_t kChunkBytes = 4 << 20;

std::vector<std::shared_ptr<std::byte>> pin_all(std::span<std::byte* const> windows,
                                                std::size_t bytes) {
  std::vector<std::shared_ptr<std::byte>> pins(windows.size());
  std::ranges::transform(windows, pins.begin(),
                         [=](std::byte* window) { return pin(window, bytes); });
  return pins;
}

std::vector<std::byte*> as_the_gpu_sees(std::span<std::byte* const> pinned) {
  std::vector<std::byte*> addresses(pinned.size());
  std::ranges::transform(pinned, addresses.begin(), device_address<std::byte>);
  return addresses;
}

}  // namespace

class CopyEngineMover::State {
 public:
  State(const WindowLayout& layout, int rank, const Windows& windows,
        std::chrono::milliseconds timeout, int sms)
      : slots_(windows.slots.begin(), windows.slots.end()),
        host_flags_(windows.flags.begin(), windows.flags.end()),
        pins_(pin_all(windows.flags, layout.flag_bytes())),
        device_flags_(as_the_gpu_sees(windows.flags)),
        on_host_{.layout = layout,
                 .windows = slots_.data(),
                 .rank = rank,
                 .flag_windows = host_flags_.data()},
        on_gpu_{.layout = layout,
                .windows = slots_.data(),
                .rank = rank,
                .flag_windows = device_flags_.data()},
        timeout_(timeout),
        engine_(on_gpu_, side_.get(), sms) {
    poison({}, side_.get());
  }

  const WindowLayout& layout() const { return on_host_.layout; }

  // Kernels read a copy of the abort flag in GPU memory, which each transfer updates at its end.
  Alarm get_alarm() const {
    return {.flag = reinterpret_cast<uint64_t*>(on_gpu_.window(on_gpu_.rank) +
                                                WindowLayout::abort_flag())};
  }

  void wait(Ticket ticket, Stream stream) {
    if (ticket >= latest_ticket_) enqueue_last_stage();
    side_.join(ticket, stream);
  }

  void check() const {
    if (const Fault fault = HostEngine(on_host_, timeout_).fault())
      throw PeerError(describe(fault));
  }

  void poison(std::span<std::byte> buffer, Stream stream) const {
    poison_if_raised({.flag = on_gpu_.flag(on_gpu_.rank, WindowLayout::abort_flag())}, buffer,
                     stream);
  }

  template <class Home>
  Ticket start(const Plan& plan, const Home& home, uint16_t tag, Stream stream, Stages stages) {
    check_plan(layout(), plan);
    const auto schedule = std::make_shared<const Schedule>(plan, on_host_.rank);
    const auto make_transfer = [=, this](const Peers& peers, uint64_t epoch) {
      return Transfer(peers, ScheduleView::of(layout().topology(), *schedule), epoch, tag, 0,
                      most_chunks(layout(), kChunkBytes));
    };
    const auto run = [=](auto& engine, const Peers& peers, uint64_t epoch, Stages range) {
      make_transfer(peers, epoch).run(engine, home, range);
    };
    const int last_stage = make_transfer(on_host_, 0).count_stages(home) - 1;
    return enqueue(run, kPhaseOf<Home>, stream, stages, last_stage);
  }

  Ticket ship(const Plan& plan, const Shipment& shipment, uint16_t tag, Stream stream) {
    const auto run = [tag, shipping = Shipping(layout(), plan, on_host_.rank, shipment)](
                         auto& engine, const Peers& peers, uint64_t epoch, Stages range) {
      shipping.run(engine, peers, epoch, tag, range);
    };
    return enqueue(run, Phase::kTokenCopy, stream, {}, Shipping::kStageCount - 1);
  }

 private:
  // The waits of `last_stage` are enqueued only when the result is needed. With one hardware queue
  // (CUDA_DEVICE_MAX_CONNECTIONS=1), all later work on any stream would stand behind them.
  template <class Run>
  Ticket enqueue(const Run& run, Phase phase, Stream stream, Stages stages, int last_stage) {
    if (is_capturing(stream))
      refuse("the copy_engine mover cannot be captured in a CUDA graph; use tile_stream");
    check();
    enqueue_last_stage();
    const uint64_t epoch = epoch_ += stages.begin == 0 ? 1 : 0;
    phase_ = phase;
    abort_on_exception([&] {
      side_.fork(stream, [&](Ticket ticket) {
        latest_ticket_ = ticket;
        // The watchdog starts first, since enqueueing can itself block on a full queue.
        watcher_.submit([=, this](const std::stop_token& stop) {
          Watchdog(on_host_, timeout_, stop).watch(on_host_, ticket, stop, [&](auto& engine) {
            run(engine, on_host_, epoch, stages);
          });
        });
        run(engine_, on_gpu_, epoch, {stages.begin, std::min(stages.end, last_stage)});
      });
    });
    last_stage_ = [=, this] {
      run(engine_, on_gpu_, epoch, {std::max(stages.begin, last_stage), stages.end});
    };
    return latest_ticket_;
  }

  void enqueue_last_stage() {
    const std::function<void()> run = std::exchange(last_stage_, nullptr);
    if (!run) return;
    abort_on_exception([&] {
      side_.extend([&] {
        run();
        check_cuda(cudaMemcpyAsync(get_alarm().flag,
                                   on_host_.flag(on_host_.rank, WindowLayout::abort_flag()),
                                   sizeof(uint64_t), cudaMemcpyHostToDevice, side_.get()),
                   "cudaMemcpyAsync");
        engine_.signal(on_gpu_.flag(on_gpu_.rank, WindowLayout::finished_flag()), latest_ticket_);
      });
    });
  }

  // Peers must not wait for a transfer that this rank enqueued only in part. The watchdog then
  // keeps releasing this rank's own waits until the mover is destroyed.
  template <class Enqueue>
  void abort_on_exception(Enqueue enqueue_work) const {
    try {
      enqueue_work();
    } catch (...) {
      HostEngine(on_host_, timeout_).abort(Fault::Kind::kAborted, phase_, on_host_.rank);
      throw;
    }
  }

  std::vector<std::byte*> slots_;
  std::vector<std::byte*> host_flags_;
  std::vector<std::shared_ptr<std::byte>> pins_;
  std::vector<std::byte*> device_flags_;
  Peers on_host_;
  Peers on_gpu_;
  std::chrono::milliseconds timeout_;
  uint64_t epoch_ = 0;
  Ticket latest_ticket_ = 0;
  Phase phase_ = Phase::kWeightCopy;  // of the latest transfer
  std::function<void()> last_stage_;  // of the latest transfer, until it is enqueued
  Worker watcher_;
  SideStream side_;  // after the watcher, which must outlive its last wait
  StreamEngine engine_;
};

CopyEngineMover::CopyEngineMover(const WindowLayout& layout, int rank, const Windows& windows,
                                 std::chrono::milliseconds timeout, int sms) {
  check_windows(layout, rank, windows.slots);
  check_windows(layout, rank, windows.flags);
  check_range("on a GPU, domain_size", layout.topology().domain_size(), 1, kMaxDeviceDomain);
  check_range("CopyEngineMover: channels", layout.channels(), 1, 1);
  check_range("CopyEngineMover: sms", sms, 1, device_attribute(cudaDevAttrMultiProcessorCount));
  state_ = std::make_unique<State>(layout, rank, windows, timeout, sms);
}
CopyEngineMover::CopyEngineMover(CopyEngineMover&&) noexcept = default;
CopyEngineMover& CopyEngineMover::operator=(CopyEngineMover&&) noexcept = default;
CopyEngineMover::~CopyEngineMover() = default;

Ticket CopyEngineMover::move_weights(const Plan& plan, const HomeWeights& weights, uint16_t tag,
                                     Stream stream, Stages stages) {
  return state_->start(plan, weights, tag, stream, stages);
}

Ticket CopyEngineMover::return_gradients(const Plan& plan, const HomeGradients& gradients,
                                         uint16_t tag, Stream stream, Stages stages) {
  check_gradients(state_->layout(), gradients);
  return state_->start(plan, gradients, tag, stream, stages);
}

Ticket CopyEngineMover::ship(const Plan& plan, const Shipment& shipment, uint16_t tag,
                             Stream stream) {
  return state_->ship(plan, shipment, tag, stream);
}

void CopyEngineMover::wait(Ticket ticket, Stream stream) { state_->wait(ticket, stream); }
void CopyEngineMover::poison(std::span<std::byte> buffer, Stream stream) const {
  state_->poison(buffer, stream);
}
void CopyEngineMover::check() const { state_->check(); }
Alarm CopyEngineMover::alarm() const { return state_->get_alarm(); }

}  // namespace trimtab::cuda
