#include <nanobind/stl/chrono.h>
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include "bindings.hpp"
#include "movers.hpp"
#include "streams.hpp"
#include "trimtab/cuda/movers.hpp"

namespace trimtab::python {
namespace {

using namespace nb::literals;
// Reaches Python as a DLPack capsule.
using Bytes = nb::ndarray<uint8_t>;

// Adds to a mover the tensors that it points to, and the selection of its GPU.
template <class Mover>
class Owning {
 public:
  // make(slots) builds the mover.
  template <class Make>
  Owning(const WindowLayout& layout, int rank, int device, std::vector<Output> windows,
         std::vector<Output> flags, Make make)
      : rank_(rank),
        device_(device),
        windows_(std::move(windows)),
        flags_(std::move(flags)),
        in_use_(layout, Memory::kDevice) {
    cuda::set_device(device);
    mover_ = make(window_addresses(windows_, layout.bytes(), Memory::kDevice),
                  window_addresses(flags_, layout.bytes(), Memory::kHost));
  }

  template <class Home, class AnyPlan>
  uint64_t start(const AnyPlan& plan, int experts, Tensors tensors, uint16_t tag, uintptr_t stream,
                 Stages stages, const std::optional<Input>& device_plan = std::nullopt) {
    return in_use_.lend<Home>(experts, std::move(tensors), device_plan, [&](const Home& home) {
      if constexpr (std::is_same_v<Home, HomeWeights>) {
        return mover_->move_weights(plan, home, tag, select(stream), stages);
      } else {
        return mover_->return_gradients(plan, home, tag, select(stream), stages);
      }
    });
  }

  uint64_t ship(const Plan& plan, const Input& rows, bool back, uint16_t tag, uintptr_t stream) {
    return in_use_.ship(rows, back, [&](const Shipment& shipment) {
      return mover_->ship(plan, shipment, tag, select(stream));
    });
  }

  void wait(uint64_t ticket, uintptr_t stream) {
    mover_->wait(ticket, select(stream));
    in_use_.release_through(ticket);
  }

  void poison(const Output& array, uintptr_t stream) const {
    mover_->poison(
        {static_cast<std::byte*>(Argument{"array", Input(array), Memory::kDevice}.data()),
         array.nbytes()},
        select(stream));
  }

  cuda::Stream select(uintptr_t stream) const { return enter(device_, stream); }
  Mover& mover() const { return *mover_; }
  int rank() const { return rank_; }

 private:
  int rank_;
  int device_;
  std::vector<Output> windows_;
  std::vector<Output> flags_;
  TensorsInUse in_use_;
  std::unique_ptr<Mover> mover_;
};

using CopyEngine = Owning<cuda::CopyEngineMover>;
using TileStream = Owning<cuda::TileStreamMover>;

template <class Mover>
nb::class_<Owning<Mover>> bind_mover(nb::module_& module, const char* name) {
  return nb::class_<Owning<Mover>>(module, name)
      .def("wait", &Owning<Mover>::wait, "ticket"_a, "stream"_a)
      .def("poison", &Owning<Mover>::poison, "array"_a, "stream"_a)
      .def_prop_ro("alarm", [](const Owning<Mover>& self) { return self.mover().alarm(); })
      .def("check", [](const Owning<Mover>& self) { self.mover().check(); });
}

template <class Home>
uint64_t start_copies(CopyEngine& self, const Plan& plan, Tensors tensors, uint16_t tag,
                      uintptr_t stream, Stages stages) {
  return self.start<Home>(plan, experts_at_home(plan, self.rank()), std::move(tensors), tag, stream,
                          stages);
}

// `plan` is a workspace of `CudaRoutes`.
template <class Home>
uint64_t start_tiles(TileStream& self, const Input& plan, int experts, Tensors tensors,
                     uint16_t tag, uintptr_t stream, Stages stages) {
  return self.start<Home>(on_gpu<const int32_t>("plan", plan).data(), experts, std::move(tensors),
                          tag, stream, stages, plan);
}

void bind_copy_engine(nb::module_& module) {
  bind_mover<cuda::CopyEngineMover>(module, "CopyEngineMover")
      .def(
          "__init__",
          [](CopyEngine* self, const WindowLayout& layout, int rank, int device,
             std::vector<Output> windows, std::vector<Output> flags,
             std::chrono::milliseconds timeout, int sms) {
            new (self) CopyEngine(
                layout, rank, device, std::move(windows), std::move(flags),
                [&](const auto& slots, const auto& pinned) {
                  return std::make_unique<cuda::CopyEngineMover>(
                      layout, rank, cuda::CopyEngineMover::Windows{.slots = slots, .flags = pinned},
                      timeout, sms);
                });
          },
          "layout"_a, "rank"_a, "device"_a, "windows"_a, "flags"_a, "timeout"_a, "sms"_a)
      .def("ship", &CopyEngine::ship, "plan"_a, "rows"_a, "back"_a, "tag"_a, "stream"_a)
      .def("move_weights", &start_copies<HomeWeights>, "plan"_a, "weights"_a, "tag"_a, "stream"_a,
           "stages"_a = Stages{})
      .def("return_gradients", &start_copies<HomeGradients>, "plan"_a, "gradients"_a, "tag"_a,
           "stream"_a, "stages"_a = Stages{});
}

void bind_tile_stream(nb::module_& module) {
  bind_mover<cuda::TileStreamMover>(module, "TileStreamMover")
      .def(
          "__init__",
          [](TileStream* self, const WindowLayout& layout, int rank, int device,
             std::vector<Output> windows, std::chrono::milliseconds timeout) {
            new (self) TileStream(layout, rank, device, std::move(windows), {},
                                  [&](const auto& slots, const auto& /*pinned*/) {
                                    return std::make_unique<cuda::TileStreamMover>(layout, rank,
                                                                                   slots, timeout);
                                  });
          },
          "layout"_a, "rank"_a, "device"_a, "windows"_a, "timeout"_a)
      .def(
          "exchange",
          [](const TileStream& self, const Input& report, const Output& out, uintptr_t stream,
             Stages stages) {
            self.mover().exchange(on_gpu<const int32_t>("report", report),
                                  on_gpu<int32_t>("out", out), self.select(stream), stages);
          },
          "report"_a, "out"_a, "stream"_a, "stages"_a = Stages{})
      .def("move_weights", &start_tiles<HomeWeights>, "plan"_a, "experts"_a, "weights"_a, "tag"_a,
           "stream"_a, "stages"_a = Stages{})
      .def("return_gradients", &start_tiles<HomeGradients>, "plan"_a, "experts"_a, "gradients"_a,
           "tag"_a, "stream"_a, "stages"_a = Stages{})
      .def(
          "abort",
          [](const TileStream& self, uintptr_t stream) {
            self.mover().abort(Phase::kWeightCopy, self.select(stream));
          },
          "stream"_a);
}

Bytes as_array(std::unique_ptr<cuda::DeviceWindow> window, std::size_t bytes, int device) {
  std::byte* data = window->data();
  const nb::capsule owner(window.release(), [](void* kept) noexcept {
    std::default_delete<cuda::DeviceWindow>()(static_cast<cuda::DeviceWindow*>(kept));
  });
  return {data, {bytes}, owner, {}, nb::dtype<uint8_t>(), DeviceTag::value, device};
}

void bind_windows(nb::module_& module) {
  module.def(
      "new_device_window",
      [](std::size_t bytes, int device) {
        cuda::set_device(device);
        auto window = std::make_unique<cuda::DeviceWindow>(bytes);
        const cuda::DeviceWindow::Handle handle = window->share();
        return std::pair(as_array(std::move(window), bytes, device),
                         nb::bytes(handle.data(), handle.size()));
      },
      "bytes"_a, "device"_a, "Zeroed memory, and the handle by which other processes open it.");
  module.def(
      "open_device_window",
      [](const nb::bytes& given, std::size_t bytes, int device) {
        cuda::DeviceWindow::Handle handle{};
        check_size("the handle", given.size(), handle.size());
        std::copy_n(given.c_str(), handle.size(), handle.begin());
        cuda::set_device(device);
        return as_array(std::make_unique<cuda::DeviceWindow>(handle), bytes, device);
      },
      "handle"_a, "bytes"_a, "device"_a);
}

}  // namespace

void bind_cuda_movers(nb::module_& module) {
  nb::class_<Stages>(module, "Stages")
      .def(nb::init<int, int>(), "begin"_a, "end"_a)
      .def_static("count", &Stages::count, "topology"_a);
  bind_windows(module);
  bind_copy_engine(module);
  bind_tile_stream(module);
}

}  // namespace trimtab::python
