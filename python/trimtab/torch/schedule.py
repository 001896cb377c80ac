"""Balances an RL step from its rollout's routing, so that no copy waits for gating."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trimtab import _core, rollout
from trimtab.torch import devices, wrappers
from trimtab.torch.balancer import Balancer, Proposal
from trimtab.torch.foresight import Foreseen
from trimtab.torch.host_pool import HostStore
from trimtab.torch.layers import balancers_in
from trimtab.torch.pool import Pool
from trimtab.torch.rehoming import Replicas, move_layers
from trimtab.torch.scope import fixed_weights

Loads = NDArray[np.int32]


def _pool_for(balancer: Balancer, stage: _core.Stage, keep_copies: bool) -> Pool:
    """Collective the first time."""
    key, setup = (stage, keep_copies, balancer._parts), balancer._pool.setup.host_driven
    if key not in balancer._kept:
        if stage == _core.Stage.recompute:
            parts = tuple(replace(part, has_gradient=False) for part in setup.parts)
            setup = replace(setup, mover="host_pool", parts=parts)
        bank = next(balancer._registry.private_banks) if keep_copies else balancer._layer % 2
        balancer._kept[key] = balancer._registry.pool(balancer.group, replace(setup, bank=bank))
    pool: Pool = balancer._kept[key]
    return pool


def _store_for(balancer: Balancer) -> HostStore:
    if (key := (HostStore, balancer._parts)) not in balancer._kept:
        node_size = 1 if balancer.mover == "distributed" else balancer.topology.domain_size
        balancer._kept[key] = HostStore(balancer.group, balancer._pool.setup, node_size)
    store: HostStore = balancer._kept[key]
    return store


class _Course:
    """One layer's way through one stage."""

    def __init__(
        self, schedule: "Schedule", stage: _core.Stage, layer: int, balancer: Balancer
    ) -> None:
        self._foresight, self._layer, self._balancer = schedule._foresights[stage], layer, balancer
        self._planner, self._loads = schedule._planners[layer], schedule._loads[layer]
        self._counts, self._step = schedule.counts, 0
        self._keeps, self._parts = schedule._keep_copies, balancer._parts
        self.pool = _pool_for(balancer, stage, self._keeps)
        self.store = _store_for(balancer) if stage == _core.Stage.recompute else None
        self.forget_copies()

    def forget_copies(self) -> None:
        shape = self._planner.topology.ranks, self._planner.topology.spare_slots
        self.pool.held = np.full(shape, -1, np.int32) if self._keeps else None

    def on_changing_weights(self) -> None:
        self.pool.held = None
        if self.store is not None:
            self._step = len(self._loads)

    def next(self) -> Foreseen | None:
        place = self._balancer.phase.place
        if self._balancer.planner is not self._planner:
            raise ValueError(
                f"{place}: the layer was re-homed or moved after this schedule was made"
            )
        if self.store is not None and torch.is_grad_enabled():
            raise ValueError(
                f"{place}: the recompute stage is forward only; use update() for gradients"
            )
        if self._step == len(self._loads) or self._balancer._parts is not self._parts:
            return None
        layout = self._foresight.layout(self._step, self._layer)
        return Foreseen(layout, self._planner, self.pool, self._passed, self.store)

    def _passed(self, load: Loads) -> None:
        foreseen = self._loads[self._step]
        self._step += 1
        self._counts.update(
            calls=1, routes=int(load.sum()), unforeseen_routes=int((load - foreseen).clip(0).sum())
        )


class Schedule:
    """Made by `plan_step`. Within a stage, a layer's n-th call is the n-th micro-batch.

    Results are exact whatever the routing turns out to be. Calls beyond the last micro-batch are
    planned after gating.
    """

    def __init__(self, model: nn.Module, loads: Loads, keep_copies: bool) -> None:
        self._model, self._loads, self._keep_copies = model, loads, keep_copies
        self._balancers = balancers_in(model)
        self._planners = [balancer.planner for balancer in self._balancers.values()]
        self._foresights = {
            stage: _core.Foresight(self._planners, loads, stage, keep_copies)
            for stage in _core.Stage
        }
        #: Over all ranks and layers: scheduled `calls`, their `routes`, and `unforeseen_routes`.
        self.counts: Counter[str] = Counter(calls=0, routes=0, unforeseen_routes=0)

    @contextmanager
    def recompute(self) -> Iterator[None]:
        """Collective: forward passes under no_grad, fed from a fresh copy in host memory."""
        with torch.no_grad(), self._stage(_core.Stage.recompute):
            yield

    @contextmanager
    def update(self) -> Iterator[None]:
        """Collective: forward and backward passes, in any order. Each use starts from the first."""
        with self._stage(_core.Stage.update):
            yield

    @contextmanager
    def _stage(self, stage: _core.Stage) -> Iterator[None]:
        balancers = list(self._balancers.values())
        with balancers[0].group.together() as settings:
            settings.update(stage=stage.name)
            if any(b._scheduled or b._reserve_next for b in balancers):
                raise ValueError("a stage cannot begin within another, or within fixed_weights")
            devices.synchronize(balancers[0].device)
        courses = [
            _Course(self, stage, layer, balancer) for layer, balancer in enumerate(balancers)
        ]
        if stage == _core.Stage.recompute:
            self._refresh(courses)
        for balancer, course in zip(balancers, courses, strict=True):
            balancer._scheduled = course.next

        def for_each(action: Callable[[_Course], None], *unused: object) -> None:
            for course in courses:
                action(course)

        try:
            # A step's closure runs between the two.
            with (
                register_optimizer_step_pre_hook(partial(for_each, _Course.on_changing_weights)),
                register_optimizer_step_post_hook(partial(for_each, _Course.forget_copies)),
                fixed_weights(self._model),
            ):
                yield
        finally:
            for balancer, course in zip(balancers, courses, strict=True):
                balancer._scheduled = course.pool.held = None

    def _refresh(self, courses: Sequence[_Course]) -> None:
        for (name, balancer), course in zip(self._balancers.items(), courses, strict=True):
            module: Any = self._model.get_submodule(name)
            with balancer.group.together():
                given = zip(module.expert_weights(), balancer._parts, strict=True)
                weights = [wrappers.whole(weight.detach()).to(part.dtype) for weight, part in given]
                balancer._check_weights(weights)
            assert course.store is not None
            with balancer.phase("host pool"):
                course.store.refresh(weights, balancer.planner.home)
        balancer.group.gather(None)


def plan_step(
    model: nn.Module,
    micro_batches: Iterable[rollout.Routing],
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    replicas: Replicas = "unstated",
    keep_copies: bool = False,
    **options: Any,
) -> Schedule:
    """Collective: starts planning a step for `model`'s layers, whose policy is spill or foremoe.

    Args:
        micro_batches: This rank's, in order, each in a form that `trimtab.routing_ids` takes.
        optimizer: If given, experts first move with their state to homes that suit this step.
        replicas: As for `rehome`.
        keep_copies: Gives each `spill` layer slots of its own, so that copies can be used again.
        options: Those of `trimtab.routing_ids`.
    """
    balancers = balancers_in(model)
    first = next(iter(balancers.values()))
    with first.group.together() as settings:
        for name, balancer in balancers.items():
            allowed = ("spill",) if keep_copies else ("spill", "foremoe")
            if balancer.planner.policy not in allowed or balancer.sharded:
                raise ValueError(
                    f"layer {name!r} has policy {balancer.planner.policy}; "
                    f"this schedule needs {' or '.join(allowed)}, unsharded"
                )
        options.setdefault("layers", len(balancers))
        counts = [
            rollout.count_layers(rollout.routing_ids(batch, **options), first.topology.experts)
            for batch in micro_batches
        ]
        if not counts or len(counts[0]) != len(balancers):
            raise ValueError(f"expected micro-batches with routing for {len(balancers)} layers")
        settings.update({"the number of micro-batches": len(counts), "keep_copies": keep_copies})
    loads = np.stack(first.group.gather(np.stack(counts, 1)), 2)

    def propose(name: str, balancer: Balancer) -> Proposal:
        home = _core.base_homes(balancer.planner, loads[list(balancers).index(name)])
        return Proposal(home, int((balancer.planner.home != home).sum()), np.nan, np.nan)

    if optimizer is not None:
        move_layers(model, optimizer, replicas, propose, {})
    return Schedule(model, loads, keep_copies)
