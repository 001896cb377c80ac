"""What a `Balancer` does out of sight: agreeing on settings, taking slots, and starting steps."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trimtab import _core
from trimtab.torch import devices, inputs, pricing
from trimtab.torch.foresight import Foreseen, Memory
from trimtab.torch.group import REFUSALS, Group
from trimtab.torch.lease import Lease
from trimtab.torch.phases import Phases
from trimtab.torch.pool import Pool, Registry, choose_mover, detect_domain_size
from trimtab.torch.routes import Dispatch, DispatchedRoutes, Routes
from trimtab.torch.shape import Part, Setup, parts_of
from trimtab.torch.shares import Share
from trimtab.torch.step import Step

T = TypeVar("T")


def is_sharded(policy: str, sharded: bool | None) -> bool:
    source = _core.method_of(policy).source
    if sharded and source == _core.Source.loans:
        raise ValueError(f"the {policy} policy lends from homes, so it cannot be sharded")
    return source == _core.Source.shards if sharded is None else sharded


def share_of(shape: Sequence[int], group: Group, options: Mapping[str, Any]) -> Share:
    """What a `Balancer` with these options will expect of a tensor of all experts."""
    if is_sharded(options.get("policy", "spill"), options.get("sharded")):
        return Share.sharded(shape[0], shape[1], group)
    home = _core.Planner(_core.Topology(group.size, shape[0]), home=options.get("home")).home
    return Share(np.flatnonzero(home == group.rank).tolist(), shape[0], group.size == 1)


def gradient_code(weights: Sequence[Tensor], data: Sequence[Tensor]) -> int:
    """Ranks need not agree on their inputs alone: once the weights train, all run backward."""
    if not torch.is_grad_enabled():
        return 0
    code = sum(getattr(w, "requires_grad", False) << (index + 1) for index, w in enumerate(weights))
    return code or int(any(getattr(tensor, "requires_grad", False) for tensor in data))


def _attempt(check: Callable[[], T], instead: T) -> tuple[T, Exception | None]:
    try:
        return check(), None
    except REFUSALS as refusal:
        return instead, refusal


class Conductor:
    _has_static_shapes = False

    def __init__(
        self,
        experts: int,
        weights: Sequence[Tensor],
        *,
        policy: str = "spill",
        spare_slots: int | None = None,
        domain_size: int | None = None,
        home: ArrayLike | None = None,
        group: dist.ProcessGroup | None = None,
        mover: str | None = None,
        sms: int = 16,
        sharded: bool | None = None,
        trainable: bool = True,
        cost_model: pricing.Choice = "auto",
        two_phase: bool = False,
    ) -> None:
        self.group = Group(group)
        self._registry = Registry.of(self.group)
        self._mover_name, self._sms, self._trainable = mover, sms, trainable
        self._cost_model, self._two_phase = cost_model, two_phase
        with self.group.together() as settings:
            self.sharded = is_sharded(policy, sharded)
            settings.update(
                policy=policy,
                sharded=self.sharded,
                mover=mover,
                sms=sms,
                trainable=trainable,
                two_phase=two_phase,
            )
        parts, hosts = self._agree_on(weights)
        with self.group.together() as settings:
            domain = detect_domain_size(hosts) if domain_size is None else domain_size
            if spare_slots is None:
                spare_slots = _core.usual_topology(
                    policy, self.group.size, experts, domain
                ).spare_slots
            self.topology = _core.Topology(self.group.size, experts, spare_slots, domain)
            planner = _core.Planner(self.topology, policy, home)
            settings.update(topology=self.topology, home=planner.home.tolist())

        self._layer = next(self._registry.layers)
        self._calls = self._calls_when_homed = 0
        self.phase = Phases(self.group.rank, self._layer, weights[0].device)
        self._latest: Routes | None = None
        #: A schedule's layout for the next call.
        self._scheduled: Callable[[], Foreseen | None] | None = None
        #  Within `fixed_weights`: the next call's step if it has begun, and how to begin the next
        # layer's.
        self._ahead: Step | None = None
        self._reserve_next: Callable[[], Step | None] | None = None
        self._take_pools(weights, parts, hosts, planner)

    @property
    def planner(self) -> _core.Planner:
        return self._router.planner

    @property
    def home_experts(self) -> list[int]:
        """The experts in this rank's weights, in order."""
        return list(self.shares[0].experts)

    @property
    def last_plan(self) -> _core.Plan | None:
        """The latest forward pass's plan. It waits for the GPU, if that made the plan."""
        with Phases(self.group.rank, self._layer, self.device)("plan"):
            return None if self._latest is None else self._latest.plan

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a model, such as a reference policy, shares the slots."""
        twin = copy.copy(self)
        twin.phase = copy.copy(self.phase)
        twin.phase.recorder = twin._scheduled = twin._ahead = twin._reserve_next = twin._latest = (
            None
        )
        twin._kept, twin._pools = {}, dict(self._pools)
        planner = self._planner_for(self.planner.home)
        twin._router = self._lobby.mover.router(planner)
        twin._pool.mover.attach(twin._router)
        twin._adopt(planner)
        return twin

    def _agree_on(self, weights: Sequence[Tensor]) -> tuple[tuple[Part, ...], NDArray[np.int64]]:
        """A whole expert's parts, and which ranks share the weights' kind of memory."""
        with self.group.together() as settings:
            parts = parts_of(weights, self._trainable)
            if self.sharded and not all(part.shape for part in parts):
                raise ValueError(
                    "a sharded weight has shape [experts], expected [experts, rows, ...]"
                )
            common = [replace(part, shape=part.shape[self.sharded :]) for part in parts]
            settings.update(weights=common, device=weights[0].device.type)
            devices.check(weights[0].device)
        if self.sharded:
            rows = np.sum(self.group.gather([part.shape[0] for part in parts]), 0).tolist()
            parts = tuple(
                replace(p, shape=(n, *p.shape[1:])) for p, n in zip(parts, rows, strict=True)
            )
        return parts, self._registry.hosts(self.group, weights[0].device)

    def _take_pools(
        self,
        weights: Sequence[Tensor],
        parts: tuple[Part, ...],
        hosts: NDArray[np.int64],
        planner: _core.Planner,
    ) -> None:
        device, topology = weights[0].device, self.topology
        if devices.is_gpu(device) and topology.physical_slots > _core.MAX_DEVICE_SLOTS:
            raise ValueError(
                f"{topology} has over {_core.MAX_DEVICE_SLOTS} slots, the most on GPUs"
            )
        #: How loads, and lent experts, travel.
        self.mover = choose_mover(
            self._mover_name,
            hosts,
            topology,
            device,
            planner.plans_on_device and not self._two_phase,
        )
        if self.mover == "tile_stream" and not planner.plans_on_device:
            raise ValueError(
                f"the {planner.policy} policy plans on the CPU, so it cannot use tile_stream"
            )
        setup = Setup(self.mover, topology, parts, device, self._sms)
        if _core.method_of(planner.policy).source == _core.Source.loans:
            self._lobby = self._pool = self._registry.pool(self.group, setup)
        else:
            self._lobby = self._registry.pool(
                self.group, replace(setup, parts=(Part((16,), torch.uint8, False),))
            )
            name = "shards" if self.sharded else "distributed"
            self._pool = self._registry.pool(
                self.group, replace(setup, mover=name, whole=True, bank=self._layer % 2)
            )
        self._parts, self.device, self.phase.device = parts, device, device
        self._pools = {tuple(part.dtype for part in parts): self._pool}
        #: What schedules have set up for this layer.
        self._kept: dict[object, Any] = {}
        self._planner_for = partial(
            _core.Planner, topology, planner.policy, cost_model=self._agree_on_prices(weights[0])
        )
        planner = self._planner_for(planner.home)
        self._router = self._lobby.mover.router(planner)
        self._adopt(planner)

    def _agree_on_prices(self, weight: Tensor) -> _core.Prices | None:
        own = None
        with self.group.together():
            if self.group.rank == 0:
                model = pricing.model_for(
                    self._cost_model,
                    self._parts,
                    weight,
                    self._trainable,
                    self.mover == "distributed",
                )
                own = None if self._cost_model is None else model.prices, model.move_cost
        first = self.group.gather(own)[0]
        assert first is not None
        prices, self._move_cost = first
        return prices and _core.Prices(*prices)

    def _adopt(self, planner: _core.Planner) -> None:
        self._router.adopt(planner)
        self._memory, self._ahead = Memory(), None
        experts, own = (
            self.topology.experts,
            np.flatnonzero(planner.home == self.group.rank).tolist(),
        )
        #: What this rank owns of each weight.
        self.shares = [
            Share.sharded(experts, part.shape[0], self.group)
            if self.sharded
            else Share(own, experts, self.group.size == 1)
            for part in self._parts
        ]
        logical = _core.Topology(self.group.size, experts, 0, self.topology.domain_size)
        self._at_home = _core.Planner(logical, "none", planner.home)

    def _follow(self, weights: Sequence[Tensor], dispatch: Dispatch) -> None:
        """Takes other slots if `weights` were cast or moved, as `Module.to` does after set-up."""
        if all(
            w.dtype == p.dtype and w.device == self.device
            for w, p in zip(weights, self._parts, strict=True)
        ):
            return None
        dtypes = tuple(weight.dtype for weight in weights)
        # Autocast comes and goes, with steps in flight, so the planner stays if it can.
        lightly = weights[0].device == self.device and bool(self._calls or self._scheduled)
        if not (lightly and dtypes in self._pools):
            if weights[0].device == self.device:
                # Ranks that changed nothing are in a load exchange; meet them there.
                routes = self._make_routes(None, dispatch)
                reports = self._exchange(routes, 0, refused=True)
                if dispatch != Dispatch.NOTHING:
                    self._compute_plan(routes, reports)
                self.group.raise_together(None, {"a change of dtype": list(dtypes)})
            parts, hosts = self._agree_on(weights)
            if not lightly:
                return self._take_pools(weights, parts, hosts, self.planner)
            self._pools[dtypes] = self._registry.pool(
                self.group, replace(self._pool.setup, parts=parts)
            )
        self._pool, self._ahead, self._memory = self._pools[dtypes], None, Memory()
        self._parts = self._pool.setup.parts
        self._pool.mover.attach(self._router)
        return None

    def _check_weights(self, weights: Sequence[Tensor]) -> None:
        inputs.check_weights(weights, self._parts, self.shares, self.device)

    def _make_routes(
        self, ids: Tensor | None, dispatch: Dispatch, host_planner: _core.Planner | None = None
    ) -> Routes:
        if ids is None:
            ids = torch.empty(0, 1, dtype=torch.int32, device=self.device)
        routes = self._router(ids, host_planner)
        routes.dispatch = dispatch
        return routes

    def _get_host_driven_pool(self) -> Pool:
        """Collective the first time, if the layer's own mover plans on the GPU."""
        setup = self._pool.setup.host_driven
        if setup is self._pool.setup:
            return self._pool
        if setup not in self._kept:
            self._kept[setup] = self._registry.pool(self.group, setup)
        pool: Pool = self._kept[setup]
        return pool

    def _foresee(self) -> Foreseen | None:
        if self._scheduled is not None:
            return self._scheduled()
        layout = self.planner.next_layout() if self._pool.setup.whole else None
        return None if layout is None else Foreseen(layout, self.planner, self._pool)

    def _step(self, copies: Routes | Foreseen, pool: Pool | None = None) -> Step:
        pool = copies.pool if isinstance(copies, Foreseen) else pool or self._pool
        return Step(Lease(pool, self._router, copies, self.phase), self._check_weights, self._link)

    def _reserve(self, weights: Callable[[], Sequence[Tensor]]) -> Step | None:
        """Begins the next call's step, short of copying, if layout and weights are at hand."""
        if self._ahead is None and (foreseen := self._foresee()) is not None:
            given = tuple(weights())
            # Under autocast they are not, until their own layer casts them.
            if _attempt(lambda: self._check_weights(given), None)[1] is None:
                self._ahead = self._step(foreseen)
                self._ahead._enter(given)
        return self._ahead

    def _link(self, step: Step) -> None:
        """Within `fixed_weights`, this layer and the next prefetch for each other."""
        following = (
            None if self._reserve_next is None or devices.in_backward() else self._reserve_next()
        )
        if following is None or following._lease.pool is step._lease.pool:
            return
        step._lease.following = following._lease, [w.detach() for w in following._weights]
        if torch.is_grad_enabled():
            following._lease.preceding = step._lease, [w.detach() for w in step._weights]

    def _exchange(
        self, routes: Routes, gradients: int, refused: bool, layout_hash: int | None = None
    ) -> Tensor:
        self._calls += 1
        layout_hash = routes.planner.layout_hash if layout_hash is None else layout_hash
        layout_hash ^= self._parts[0].dtype.itemsize
        if self._has_static_shapes:
            # Nothing else would tell the ranks that their dispatch buffers differ in width.
            layout_hash ^= routes.ids.shape[-1] << 8
        report = routes.report(
            _core.Call(self._layer, self._calls % 2**31, layout_hash, gradients, refused)
        )
        with self.phase("load exchange"):
            return self._lobby.mover.exchange(report)

    def _compute_plan(self, routes: Routes, reports: Tensor, layout: Any = None) -> bool:
        """Returns False if the host knows that some rank rejected its input."""
        with self.phase("plan", waits_for_peers=False):
            if not routes.settle(reports, layout):
                return False
        if routes.dispatch == Dispatch.TOKEN_COUNTS:
            with self.phase("plan", waits_for_peers=False):
                message = routes.sort_by_rank()
            with self.phase("load exchange"):
                routes.token_messages = self._lobby.mover.exchange(message).cpu().numpy()
                self._lobby.mover.check()
        if routes.dispatch == Dispatch.NOTHING or routes.plan_is_on_host:
            return True
        with self.phase("plan", waits_for_peers=False):
            return routes.validate_on_host(reports)

    def _settle(
        self, routes: Routes, reports: Tensor, error: Exception | None, layout: Any = None
    ) -> None:
        if error is not None and self.group.size == 1:
            self.group.raise_together(error, {})
        if not self._compute_plan(routes, reports, layout):
            self.group.raise_together(error, {})
        if error is not None:
            # The GPU planned, so the others will learn of it from there.
            raise error

    def _note(self, routes: Routes, reports: Tensor) -> None:
        self._latest = routes
        self._router.remember(routes)
        if self.phase.recorder is not None:
            self.phase.recorder.note(routes, reports)

    def _plan(
        self,
        checked_ids: Callable[[], Tensor],
        gradients: int,
        dispatch: Dispatch = Dispatch.NOTHING,
    ) -> Step:
        """A refusal from `checked_ids` is raised on every rank."""
        ids, error = _attempt(checked_ids, None)
        routes = self._make_routes(ids, dispatch)
        if devices.in_backward():
            return self._plan_again(routes, gradients, error)
        step, self._ahead = self._ahead, None
        foreseen = self._foresee() if step is None else step._lease.copies
        if not isinstance(foreseen, Foreseen):
            reports = self._exchange(routes, gradients, error is not None)
            self._settle(routes, reports, error)
            if self._memory:
                self._memory.note(reports, None)
            self._note(routes, reports)
            return self._step(routes)
        reports = self._exchange(routes, gradients, error is not None, foreseen.hash).cpu()
        self._settle(routes, reports, error, foreseen.passed and foreseen.layout)
        if foreseen.passed is not None:
            foreseen.passed(
                reports.numpy()[:, _core.REPORT_HEADER_WORDS :][:, : self.topology.experts]
            )
        # A forward pass from the host pool has no backward.
        self._memory.note(reports, None if foreseen.store else foreseen)
        self._note(routes, reports)
        step = step or self._step(foreseen)
        step._lease.routes = routes
        return step

    def _plan_again(self, routes: Routes, gradients: int, error: Exception | None) -> Step:
        """A recomputation, which leaves no trace."""
        reports = self._exchange(routes, gradients, error is not None)
        foreseen = self._memory.recall(reports)
        layout = self.planner.next_layout() if foreseen is None else foreseen.layout
        routes.is_recomputation = True
        self._settle(routes, reports, error, layout)
        step = self._step(foreseen or routes)
        step._lease.routes = self._latest = routes
        return step

    def _plan_at_home(
        self, checked_ids: Callable[[], Tensor], gradients: int, dispatch: Dispatch
    ) -> Lease:
        """The first of two phases."""
        ids, error = _attempt(checked_ids, None)
        routes = self._make_routes(ids, dispatch, self._at_home)
        self._settle(routes, self._exchange(routes, gradients, error is not None), error)
        return self._step(routes)._lease

    def _plan_dispatched(
        self, checked_counts: Callable[[], list[int]], gradients: int
    ) -> tuple[list[int], int, Callable[[], Step]]:
        """The counts, the fullest rank's rows, and a call that plans, from any thread."""
        counts, error = _attempt(checked_counts, [0] * len(self.home_experts))
        routes = DispatchedRoutes(self.planner, self.group.rank, counts)
        reports = self._exchange(routes, gradients, error is not None).cpu()
        # Refusals are raised here, by a collective.
        self._settle(DispatchedRoutes(self._at_home, self.group.rank, counts), reports, error)
        again, pool = devices.in_backward(), self._get_host_driven_pool()

        def settle() -> Step:
            self._settle(routes, reports, None)
            if not again:
                self._note(routes, reports)
            return self._step(routes, pool)

        return counts, int(reports[:, _core.REPORT_HEADER_WORDS :].sum(1).max()), settle
