#include <atomic>
#include <memory>
#include <vector>

#include "cuda/side_stream.hpp"
#include "transfer/checks.hpp"
#include "transfer/device_engine.cuh"
#include "transfer/poison.hpp"
#include "transfer/report_header.hpp"
#include "trimtab/cuda/movers.hpp"

namespace trimtab::cuda {
namespace {

constexpr int kExchangeThreads = 512;
// Few enough that each has the registers for many loads in flight.
constexpr int kThreads = 256;
constexpr std::size_t kChunkBytes = 96 << 10;
constexpr std::size_t kLargestTile = 24 << 10;

// Counts a kernel's own launches, which a graph replays without the host.
TRIMTAB_DEVICE uint64_t next_epoch(uint64_t* counter, Stages stages) {
  const uint64_t epoch = *counter + (stages.begin == 0 ? 1 : 0);
  BlockLanes{}.once([&] { *counter = epoch; });
  return epoch;
}

// A warp for each peer.
TRIMTAB_KERNEL(kExchangeThreads)
exchange_kernel(TRIMTAB_CONSTANT DeviceRank rank, uint64_t* counter, Stages stages,
                const int32_t* report, int32_t* reports) {
  const Peers& peers = rank.peers;
  const Topology& topology = peers.layout.topology();
  const uint64_t exchange = next_epoch(counter, stages);
  constexpr int kWarps = kExchangeThreads / Warp::size();
  const int warp = Block::index() / Warp::size();
  DeviceEngine<Warp> engine(rank, TilePipeline(shared_memory(), 0));

  for (int peer = warp; stages.begin == 0 && peer < topology.ranks(); peer += kWarps)
    post_report(engine, peers, exchange, peer, report);
  const std::size_t bytes = sizeof(int32_t) * report_words(topology);
  for (int peer = warp; stages.end > 1 && peer < topology.ranks(); peer += kWarps) {
    if (!await_report(engine, peers, exchange, peer)) {
      // The kernel that reads the reports may have another mover's alarm.
      if (Warp::index() > 0) return;
      reports[peer * report_words(topology) + header::kFault] =
          static_cast<int32_t>(Fault::Kind::kTimeout);
      return;
    }
    engine.copy(reinterpret_cast<std::byte*>(reports) + peer * bytes,
                peers.window(peers.rank) + peers.layout.reports(exchange) + peer * bytes, bytes);
  }
}

struct TransferJob {
  DeviceRank rank;
  const int32_t* plan;
  uint64_t* epochs;  // [channels]
  Stages stages;
  uint16_t tag;
  int chunk_limit;
  uint32_t tile_bytes;
};

// Shared memory holds the schedule, then the pipeline.
constexpr std::size_t schedule_bytes(const Topology& topology) {
  return round_up<std::size_t>(sizeof(ScheduleView) + sizeof(Link) * topology.slots() +
                                   sizeof(int32_t) * ScheduleView::words(topology),
                               128);
}

// A block for each channel. Channels never wait for each other, so they need not run together.
template <class Home>
TRIMTAB_KERNEL(kThreads)
transfer_kernel(TRIMTAB_CONSTANT TransferJob job, TRIMTAB_CONSTANT Home home) {
  const Peers& peers = job.rank.peers;
  const Topology& topology = peers.layout.topology();
  const uint64_t epoch = next_epoch(job.epochs + block_index(), job.stages);

  auto* schedule = reinterpret_cast<ScheduleView*>(shared_memory());
  if (in_first_warp()) {
    auto* links = reinterpret_cast<Link*>(schedule + 1);
    const ScheduleView built =
        build_schedule(WarpLanes{}, PlanView(topology, job.plan), peers.rank, links,
                       reinterpret_cast<int32_t*>(links + topology.slots()));
    if (Warp::index() == 0) *schedule = built;
  }
  const auto has_no_error = [&] {
    return Block::all(Block::index() > 0 || !is_raised(job.rank.alarm));
  };
  const bool can_start = has_no_error();
  const Transfer transfer(peers, *schedule, epoch, job.tag, block_index(), job.chunk_limit);
  if (can_start) {
    DeviceEngine<Block> engine(
        job.rank, TilePipeline(shared_memory() + schedule_bytes(topology), job.tile_bytes));
    transfer.run(engine, home, job.stages);
    engine.finish();
  }
  if constexpr (std::is_same_v<Home, HomeGradients>) {
    if (!has_no_error()) transfer.invalidate(BlockLanes{}, home);
  }
}

TRIMTAB_KERNEL(32) abort_kernel(Alarm alarm, Fault fault) { raise(alarm, fault, true); }

using PinnedMirror = std::unique_ptr<Alarm::Mirror, Release<cudaFreeHost>>;

PinnedMirror new_mirror() {
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, sizeof(Alarm::Mirror), cudaHostAllocMapped), "cudaHostAlloc");
  return PinnedMirror(std::construct_at(static_cast<Alarm::Mirror*>(memory)));
}

}  // namespace

class TileStreamMover::State {
 public:
  State(const WindowLayout& layout, int rank, std::span<std::byte* const> windows,
        std::chrono::nanoseconds timeout)
      : windows_(on_device(windows.data(), windows.size())),
        counters_(
            on_device(std::vector<uint64_t>(1 + layout.channels()).data(), 1 + layout.channels())),
        rank_{.peers = {.layout = layout, .windows = windows_.get(), .rank = rank},
              .alarm = {.flag = reinterpret_cast<uint64_t*>(windows[layout.in_domain(rank)] +
                                                            WindowLayout::abort_flag()),
                        .mirror = device_address(mirror_.get()),
                        .windows = windows_.get(),
                        .domain_size = static_cast<int>(windows.size())},
              .timeout_ns = static_cast<uint64_t>(timeout.count())} {
    const std::size_t limit = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    check_range("TileStreamMover: the bytes of a schedule", static_cast<int64_t>(fixed_bytes()), 0,
                static_cast<int64_t>(limit));
    if (device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9) {
      tile_bytes_ =
          lesser(kLargestTile, (limit - fixed_bytes()) / TilePipeline::kTiles / 1024 * 1024);
    }
    allow_shared_memory(transfer_kernel<HomeWeights>, limit);
    allow_shared_memory(transfer_kernel<HomeGradients>, limit);
    allow_shared_memory(exchange_kernel, 0);
    allow_shared_memory(abort_kernel, 0);
    poison_if_raised(rank_.alarm, {}, side_.get());
  }

  const DeviceRank& rank() const { return rank_; }
  uint64_t* exchanges() const { return counters_.get(); }
  SideStream& side() { return side_; }

  void check() const {
    Fault fault = fault_in(std::atomic_ref(mirror_->word).load(std::memory_order_acquire));
    if (!fault) return;
    fault.value = mirror_->value;
    fault.expected = mirror_->expected;
    throw PeerError(describe(fault));
  }

  template <class Home>
  Ticket start(const int32_t* plan, const Home& home, uint16_t tag, Stream stream, Stages stages) {
    check();
    const WindowLayout& layout = rank_.peers.layout;
    const uint32_t tile_bytes = std::is_same_v<Home, HomeWeights> ? tile_bytes_ : 0;
    const TransferJob job{rank_,     plan, counters_.get() + 1,
                          stages,    tag,  most_chunks(layout, kChunkBytes),
                          tile_bytes};
    try {
      return side_.fork(stream, [&](Ticket) {
        launch(transfer_kernel<Home>,
               {layout.channels(), kThreads, fixed_bytes() + TilePipeline::kTiles * tile_bytes,
                side_.get()},
               job, home);
      });
    } catch (...) {
      // Otherwise the peers would wait for this rank until their timeout.
      abort(kPhaseOf<Home>, side_.get());
      throw;
    }
  }

  void abort(Phase phase, Stream stream) const {
    const Fault fault{.kind = Fault::Kind::kAborted,
                      .phase = phase,
                      .rank = static_cast<int16_t>(rank_.peers.rank)};
    launch(abort_kernel, {1, 1, 0, stream}, rank_.alarm, fault);
  }

 private:
  std::size_t fixed_bytes() const {
    return schedule_bytes(rank_.peers.layout.topology()) + TilePipeline::kHeaderBytes;
  }

  DeviceArray<std::byte*> windows_;
  DeviceArray<uint64_t> counters_;  // of exchanges, then of each channel's transfers
  PinnedMirror mirror_ = new_mirror();
  DeviceRank rank_;
  uint32_t tile_bytes_ = 0;
  SideStream side_;  // last, so that it finishes before the rest goes
};

TileStreamMover::TileStreamMover(const WindowLayout& layout, int rank,
                                 std::span<std::byte* const> windows,
                                 std::chrono::milliseconds timeout) {
  check_windows(layout, rank, windows);
  check_range("on a GPU, domain_size", layout.topology().domain_size(), 1, kMaxDeviceDomain);
  state_ = std::make_unique<State>(layout, rank, windows, timeout);
}
TileStreamMover::TileStreamMover(TileStreamMover&&) noexcept = default;
TileStreamMover& TileStreamMover::operator=(TileStreamMover&&) noexcept = default;
TileStreamMover::~TileStreamMover() = default;

void TileStreamMover::exchange(std::span<const int32_t> report, std::span<int32_t> reports,
                               Stream stream, Stages stages) {
  const Topology& topology = state_->rank().peers.layout.topology();
  check_one_domain(topology);
  check_size("exchange: the report", report.size(), report_words(topology));
  check_size("exchange: the output", reports.size(), report.size() * topology.ranks());
  check();
  launch(exchange_kernel, {1, kExchangeThreads, 0, stream}, state_->rank(), state_->exchanges(),
         stages, report.data(), reports.data());
}

Ticket TileStreamMover::move_weights(const int32_t* plan, const HomeWeights& weights, uint16_t tag,
                                     Stream stream, Stages stages) {
  return state_->start(plan, weights, tag, stream, stages);
}

Ticket TileStreamMover::return_gradients(const int32_t* plan, const HomeGradients& gradients,
                                         uint16_t tag, Stream stream, Stages stages) {
  check_gradients(state_->rank().peers.layout, gradients);
  return state_->start(plan, gradients, tag, stream, stages);
}

void TileStreamMover::wait(Ticket ticket, Stream stream) { state_->side().join(ticket, stream); }
void TileStreamMover::poison(std::span<std::byte> buffer, Stream stream) const {
  poison_if_raised(alarm(), buffer, stream);
}
void TileStreamMover::check() const { state_->check(); }
Alarm TileStreamMover::alarm() const { return state_->rank().alarm; }

void TileStreamMover::abort(Phase phase, Stream stream) { state_->abort(phase, stream); }

}  // namespace trimtab::cuda
