"""Ways to carry loads, weights and gradients between ranks. All take the same calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from trimtab import _core
from trimtab.torch import shared_memory
from trimtab.torch.arrays import as_bytes, view
from trimtab.torch.group import Group
from trimtab.torch.router import Router
from trimtab.torch.shape import Setup

Wait = Callable[[], None]


class Planned(Protocol):
    @property
    def plan(self) -> _core.Plan: ...


def byte_views(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else view(as_bytes(tensor)) for tensor in tensors]


class Mover(ABC):
    """Owns a rank's slots. Transfers start at once, and return the call that waits for them."""

    #: The error flag that kernels test, if a fault can occur while the host is not waiting.
    alarm: _core.Alarm | None = None
    #: Whether a weight transfer takes SMs, so that a GEMM should not start beside it.
    occupies_sms = False

    def __init__(
        self, group: Group, setup: Setup, layout: _core.WindowLayout, window: Tensor
    ) -> None:
        self.group, self.device, self.bytes = group, setup.device, layout.bytes
        self.reaches_all_ranks = setup.topology.domain_size == group.size
        #: Of a rank's slots, those before this are its parameters themselves.
        self.first_slot = setup.first_slot
        spare, parts = setup.topology.slots - self.first_slot, list(enumerate(setup.parts))
        self.weight_slots = tuple(
            part.slots_in(window, layout.weights(i), spare) for i, part in parts
        )
        self.gradient_slots = tuple(
            part.slots_in(window, layout.gradients(i), spare) if part.has_gradient else None
            for i, part in parts
        )

    def router(self, planner: _core.Planner) -> Router:
        return Router(planner, self.group.rank, self.device)

    def attach(self, router: Router) -> None:  # noqa: B027 (only kernels that plan need it)
        """Makes the router's later steps report their faults to this mover."""

    def check(self) -> None:  # noqa: B027 (a wait on the host raises instead)
        """Raises a fault that a GPU has found."""

    def exchange(self, report: Tensor) -> Tensor:
        report = report.to(self.device)
        reports = self._new_reports(report)
        dist.all_gather_into_tensor(reports.view(-1), report, self.group.handle)
        return reports

    @abstractmethod
    def move_weights(self, copies: Planned, weights: Sequence[Tensor], tag: int) -> Wait: ...

    @abstractmethod
    def return_gradients(
        self, copies: Planned, gradients: Sequence[Tensor | None], tag: int
    ) -> Wait: ...

    def ship(self, plan: _core.Plan, rows: Tensor, back: bool, tag: int) -> Wait:
        """Sends `rows` into the holders' first part, or fills them from their second."""
        raise NotImplementedError

    def abort(self) -> None:  # noqa: B027 (without windows, peers have only their time-out)
        """Tells the domain's ranks not to wait for this one."""

    def poison(self, tensor: Tensor) -> None:  # noqa: B027 (a wait on the host raises instead)
        """Fills `tensor` with NaN if there has been a fault that the host could not yet know of."""

    def _new_reports(self, report: Tensor) -> Tensor:
        return report.new_empty(self.group.size, len(report))


class SharedMemoryMover(Mover):
    """For CPU ranks: a C++ thread copies straight into peers' slots."""

    def __init__(self, group: Group, setup: Setup) -> None:
        layout, domain = setup.layout(), setup.domain_of(group.rank)
        windows = shared_memory.share(group, domain, layout.bytes)
        super().__init__(group, setup, layout, windows[group.rank - domain.start])
        self._native = _core.HostMover(layout, group.rank, list(map(view, windows)), group.timeout)

    def exchange(self, report: Tensor) -> Tensor:
        if not self.reaches_all_ranks:
            return super().exchange(report)
        reports = self._new_reports(report)
        self._native.exchange(view(report), view(reports))
        return reports

    def move_weights(self, copies: Planned, weights: Sequence[Tensor], tag: int) -> Wait:
        ticket = self._native.move_weights(copies.plan, byte_views(weights), tag)
        return lambda: self._native.wait(ticket)

    def return_gradients(
        self, copies: Planned, gradients: Sequence[Tensor | None], tag: int
    ) -> Wait:
        ticket = self._native.return_gradients(copies.plan, byte_views(gradients), tag)
        return lambda: self._native.wait(ticket)

    def ship(self, plan: _core.Plan, rows: Tensor, back: bool, tag: int) -> Wait:
        ticket = self._native.ship(plan, view(as_bytes(rows)), back, tag)
        return lambda: self._native.wait(ticket)

    def abort(self) -> None:
        self._native.abort()
