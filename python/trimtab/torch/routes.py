"""One micro-batch's routes on one rank: counted, planned, and mapped to slots and rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trimtab import _core
from trimtab.torch import devices
from trimtab.torch.arrays import view

Layout = NDArray[np.int32] | None


class Dispatch(Enum):
    """What the host must know before a step's tokens can be dispatched."""

    NOTHING = auto()  # one rank, static shapes, or a dispatcher that is not trimtab's
    PLAN = auto()
    TOKEN_COUNTS = auto()  # the plan, and the tokens that each pair of ranks exchanges


class Routes(ABC):
    """`report` first, then `settle`, then the rest in any order.

    A `capacity` of 0 packs a token buffer; otherwise each rank has that many rows of it.
    """

    _plan: _core.Plan | None = None
    dispatch = Dispatch.NOTHING
    is_recomputation = False
    is_in_history = False  # True once a kernel has added the load
    #: Under `Dispatch.TOKEN_COUNTS`: the results of `sort_by_rank`, with every rank's message.
    physical_ids: Tensor
    send_rows: Tensor
    token_messages: NDArray[np.int32]

    def __init__(self, planner: _core.Planner, rank: int, ids: Tensor) -> None:
        self.planner, self.topology, self.rank, self.ids = planner, planner.topology, rank, ids

    def settle(self, reports: Tensor, layout: Layout = None) -> bool:
        """Plans from all ranks' reports. False if one of them refused its input."""
        self._plan = _core.plan_reports(self.planner, view(reports.cpu()), layout)
        return self._plan is not None

    def validate_on_host(self, reports: Tensor) -> bool:
        """Raise or return as `settle` does, for a plan that a GPU has made."""
        return True

    @property
    def plan(self) -> _core.Plan:
        assert self._plan is not None
        return self._plan

    @property
    def plan_is_on_host(self) -> bool:
        return self._plan is not None

    def check_capacity(self, capacity: int) -> None:
        """Kernels check it themselves, for a plan that the host has not seen."""
        if self._plan is not None:
            _core.check_capacity(self._plan, capacity)

    @abstractmethod
    def report(self, call: _core.Call) -> Tensor:
        """This rank's part of the load exchange."""

    @abstractmethod
    def slot_tokens(self) -> Tensor:
        """int32 [ranks, slots], on the ids' device."""

    @abstractmethod
    def split(self) -> Tensor:
        """int32 [ranks, slots], on the ids' device: the routes that this rank sends."""

    @abstractmethod
    def reroute(self) -> Tensor:
        """Physical ids, shaped and typed as the expert ids."""

    def sort_by_rank(self, capacity: int = 0) -> Tensor:
        """Set `physical_ids` and `send_rows`: each token's row for each rank that it is sent to.

        Returns a message in the form of a report: `top_k`, then from `REPORT_HEADER_WORDS` on the
        token count for each rank.
        """
        physical = self.physical_ids = self.reroute()
        self.send_rows = self._words(*physical.shape)
        size, top_k = _core.report_words(self.topology), physical.shape[-1]
        message = physical.new_zeros(size, dtype=torch.int32)
        message[0].fill_(top_k)
        counts = message[_core.REPORT_HEADER_WORDS :][: self.topology.ranks]
        self._sort_by_rank(physical, top_k, capacity, self.send_rows, counts)
        return message

    def sort_by_slot(
        self, ids: Tensor, groups: _core.SlotGroups, row_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each route's row, each slot's end within its group, and each row's route."""
        out = self._words(*ids.shape), self._words(self.topology.slots), self._words(row_count)
        self._sort_by_slot(ids, groups, *out)
        return out

    @abstractmethod
    def _sort_by_rank(
        self, physical: Tensor, top_k: int, capacity: int, rows: Tensor, counts: Tensor
    ) -> None: ...

    @abstractmethod
    def _sort_by_slot(
        self, ids: Tensor, groups: _core.SlotGroups, rows: Tensor, ends: Tensor, row_routes: Tensor
    ) -> None: ...

    def _words(self, *shape: int) -> Tensor:
        return self.ids.new_empty(shape, dtype=torch.int32)


class CpuRoutes(Routes):
    def report(self, call: _core.Call) -> Tensor:
        report = self._words(_core.report_words(self.topology))
        _core.write_report(self.topology, call, view(self.ids), view(report))
        return report

    def slot_tokens(self) -> Tensor:
        return torch.tensor(self.plan.slot_tokens)

    def split(self) -> Tensor:
        return torch.from_numpy(self.plan.split(self.rank))

    def reroute(self) -> Tensor:
        physical = torch.empty_like(self.ids)
        _core.reroute(self.plan, self.rank, view(self.ids), view(physical))
        return physical

    def _sort_by_rank(
        self, physical: Tensor, top_k: int, capacity: int, rows: Tensor, counts: Tensor
    ) -> None:
        _core.sort_by_rank(self.topology, view(physical), top_k, capacity, view(rows), view(counts))

    def _sort_by_slot(
        self, ids: Tensor, groups: _core.SlotGroups, rows: Tensor, ends: Tensor, row_routes: Tensor
    ) -> None:
        _core.sort_by_slot(view(ids), groups, view(rows), view(ends), view(row_routes))


class DispatchedRoutes(CpuRoutes):
    """Routes that have reached their experts' homes, which now count as their sources."""

    def __init__(self, planner: _core.Planner, rank: int, counts: Sequence[int]) -> None:
        super().__init__(planner, rank, torch.empty(0, dtype=torch.int32, device="cpu"))
        self.counts = counts

    def report(self, call: _core.Call) -> Tensor:
        report = super().report(call)
        own = np.flatnonzero(self.planner.home == self.rank)
        report.numpy()[_core.REPORT_HEADER_WORDS + own] = self.counts
        return report


class GpuRoutes(Routes):
    """Host-driven: kernels count and reroute, and the CPU plans in between."""

    def __init__(
        self, planner: _core.Planner, rank: int, ids: Tensor, alarm: "_core.Alarm | None" = None
    ) -> None:
        super().__init__(planner, rank, ids)
        self.workspace = self._words(_core.CudaRoutes.workspace_words(self.topology, ids.numel()))
        self._kernels = _core.CudaRoutes(
            self.topology, rank, ids.numel(), view(self.workspace), alarm
        )

    @property
    def _stream(self) -> int:
        return devices.stream(self.ids.device)

    def report(self, call: _core.Call) -> Tensor:
        report = self._words(_core.report_words(self.topology))
        self._kernels.write_report(call, view(self.ids), view(report), self._stream)
        return report

    def settle(self, reports: Tensor, layout: Layout = None) -> bool:
        if not super().settle(reports, layout):
            return False
        self._kernels.upload(self.plan, self._stream)
        return True

    def slot_tokens(self) -> Tensor:
        return self._table(_core.CudaRoutes.slot_tokens_offset(self.topology))

    def split(self) -> Tensor:
        return self._table(_core.CudaRoutes.split_offset(self.topology))

    def reroute(self) -> Tensor:
        physical = torch.empty_like(self.ids)
        self._kernels.reroute(view(self.ids), view(physical), self._stream)
        return physical

    def remember(self, plan: _core.Plan, ring: Tensor) -> None:
        """Upload a plan that the host made, and add it to a history in GPU memory."""
        self._kernels.upload(plan, self._stream, view(ring))

    def _sort_by_rank(
        self, physical: Tensor, top_k: int, capacity: int, rows: Tensor, counts: Tensor
    ) -> None:
        scratch = self._allocate_sort_scratch(physical)
        self._kernels.sort_by_rank(
            view(physical), top_k, capacity, view(rows), view(counts), view(scratch), self._stream
        )

    def _sort_by_slot(
        self, ids: Tensor, groups: _core.SlotGroups, rows: Tensor, ends: Tensor, row_routes: Tensor
    ) -> None:
        scratch = self._allocate_sort_scratch(ids)
        self._kernels.sort_by_slot(
            view(ids), groups, view(rows), view(ends), view(row_routes), view(scratch), self._stream
        )

    def _allocate_sort_scratch(self, ids: Tensor) -> Tensor:
        return self._words(_core.CudaRoutes.sort_words(self.topology, ids.numel()))

    def _table(self, offset: int) -> Tensor:
        return self.workspace[offset : offset + self.topology.physical_slots].view(
            self.topology.ranks, -1
        )


class DeviceDrivenRoutes(GpuRoutes):
    """A kernel plans too. Only `plan` waits for the GPU."""

    def __init__(
        self,
        planner: _core.Planner,
        rank: int,
        ids: Tensor,
        home_words: Tensor,
        ring: Tensor,
        mover: "_core.TileStreamMover",
    ) -> None:
        super().__init__(planner, rank, ids, mover.alarm)
        self._home_words, self._ring, self._mover = home_words, ring, mover
        self._replayed = devices.is_capturing(ids.device)

    def settle(self, reports: Tensor, layout: Layout = None) -> bool:
        if layout is not None:
            return super().settle(reports, layout)
        if self._replayed and self.dispatch != Dispatch.NOTHING:
            raise ValueError(
                "to be captured in a CUDA graph, Experts needs a capacity and no DeepEP"
            )
        self.is_in_history = True
        self._kernels.plan(
            self.planner,
            view(self._home_words),
            view(reports),
            view(self._ring[:0] if self.is_recomputation else self._ring),
            self._stream,
            self.dispatch != Dispatch.NOTHING,
        )
        return True

    def validate_on_host(self, reports: Tensor) -> bool:
        # The kernel plans an empty load for invalid reports. The host's planner can say why.
        return bool(self.plan.slot_tokens.any()) or Routes.settle(self, reports)

    @property
    def plan(self) -> _core.Plan:
        plan = self._plan or self._kernels.download(self._stream)
        self._mover.check()
        # Each replay of a graph writes a new plan to the same workspace.
        self._plan = None if self._replayed else plan
        return plan
