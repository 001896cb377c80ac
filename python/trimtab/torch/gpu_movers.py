"""The two ways of driving GPUs that can write to each other's memory."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from trimtab import _core
from trimtab.torch import devices, gpu_memory, shared_memory
from trimtab.torch.arrays import as_bytes, view
from trimtab.torch.group import Group
from trimtab.torch.movers import Mover, Planned, Wait, byte_views
from trimtab.torch.router import DeviceRouter, Router
from trimtab.torch.routes import GpuRoutes
from trimtab.torch.shape import Setup


class _GpuMover(Mover):
    _native: "_core.CopyEngineMover | _core.TileStreamMover"

    def __init__(self, group: Group, setup: Setup, layout: _core.WindowLayout) -> None:
        domain = setup.domain_of(group.rank)
        windows = gpu_memory.share(group, domain, layout.bytes, setup.device)
        super().__init__(group, setup, layout, windows[group.rank - domain.start])
        self._windows = list(map(view, windows))
        # Steps on different streams still share the slots.
        self._stream = devices.StreamChain(self.device)

    def poison(self, tensor: Tensor) -> None:
        self._native.poison(view(tensor), self._stream())

    def check(self) -> None:
        self._native.check()

    def _wait(self, ticket: int) -> None:
        self._native.wait(ticket, self._stream())


class CopyEngineMover(_GpuMover):
    """Host-driven: loads meet in host memory, the CPU plans, and copy engines move the weights."""

    _native: "_core.CopyEngineMover"

    def __init__(self, group: Group, setup: Setup) -> None:
        layout = setup.layout()
        super().__init__(group, setup, layout)
        # Only the pages of the flags and reports are ever touched.
        on_host = shared_memory.share(group, setup.domain_of(group.rank), layout.bytes)
        self._host = _core.HostMover(layout, group.rank, list(map(view, on_host)), group.timeout)
        with group.together():
            self._native = _core.CopyEngineMover(
                layout,
                group.rank,
                self.device.index or 0,
                self._windows,
                list(map(view, on_host)),
                group.timeout,
                setup.sms,
            )
        self.alarm = self._native.alarm

    def exchange(self, report: Tensor) -> Tensor:
        if devices.is_capturing(self.device):
            raise ValueError(
                "the copy_engine mover cannot be captured in a CUDA graph; use mover='tile_stream'"
            )
        if not self.reaches_all_ranks:
            return super().exchange(report)
        report = report.cpu()
        reports = self._new_reports(report)
        self._host.exchange(view(report), view(reports))
        return reports

    def move_weights(self, copies: Planned, weights: Sequence[Tensor], tag: int) -> Wait:
        return partial(
            self._wait,
            self._native.move_weights(copies.plan, byte_views(weights), tag, self._stream()),
        )

    def return_gradients(
        self, copies: Planned, gradients: Sequence[Tensor | None], tag: int
    ) -> Wait:
        return partial(
            self._wait,
            self._native.return_gradients(copies.plan, byte_views(gradients), tag, self._stream()),
        )

    def ship(self, plan: _core.Plan, rows: Tensor, back: bool, tag: int) -> Wait:
        return partial(
            self._wait, self._native.ship(plan, view(as_bytes(rows)), back, tag, self._stream())
        )

    def abort(self) -> None:
        self._host.abort()


class TileStreamMover(_GpuMover):
    """Device-driven: kernels exchange loads, plan and move the weights; the host never waits."""

    _native: "_core.TileStreamMover"
    occupies_sms = True

    def __init__(self, group: Group, setup: Setup) -> None:
        layout = setup.layout(channels=setup.sms)
        super().__init__(group, setup, layout)
        with group.together():
            self._native = _core.TileStreamMover(
                layout, group.rank, self.device.index or 0, self._windows, group.timeout
            )
        self.alarm = self._native.alarm

    def router(self, planner: _core.Planner) -> Router:
        return DeviceRouter(planner, self.group.rank, self.device, self._native)

    def attach(self, router: Router) -> None:
        assert isinstance(router, DeviceRouter)
        router.mover = self._native

    def exchange(self, report: Tensor) -> Tensor:
        self._native.check()
        if not self.reaches_all_ranks:
            return super().exchange(report)
        report = report.to(self.device)
        reports = self._new_reports(report)
        self._native.exchange(view(report), view(reports), self._stream())
        return reports

    def move_weights(self, copies: Planned, weights: Sequence[Tensor], tag: int) -> Wait:
        return self._start(self._native.move_weights, copies, weights, tag)

    def return_gradients(
        self, copies: Planned, gradients: Sequence[Tensor | None], tag: int
    ) -> Wait:
        return self._start(self._native.return_gradients, copies, gradients, tag)

    def abort(self) -> None:
        self._native.abort(self._stream())

    def _start(
        self,
        transfer: Callable[..., int],
        copies: Planned,
        tensors: Sequence[Tensor | None],
        tag: int,
    ) -> Wait:
        assert isinstance(copies, GpuRoutes)
        experts = int((copies.planner.home == copies.rank).sum())
        return partial(
            self._wait,
            transfer(view(copies.workspace), experts, byte_views(tensors), tag, self._stream()),
        )
