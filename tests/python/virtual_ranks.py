"""Many ranks on one GPU, driven from one thread, stage by stage."""

from datetime import timedelta

import torch

import target
from trimtab import Planner, _core
from trimtab.torch import devices
from trimtab.torch.arrays import view
from trimtab.torch.movers import byte_views
from trimtab.torch.routes import CpuRoutes, DeviceDrivenRoutes, GpuRoutes
from trimtab.torch.shape import Setup, parts_of

DEVICE = torch.device(target.DEVICE, 0)


def stream():
    return devices.stream(DEVICE)


def aligned_zeros(size, device):
    # Whole pages, since CUDA pins a page only once.
    memory = torch.zeros(size + 8192, dtype=torch.uint8, device=device)
    return memory[-memory.data_ptr() % 4096 :][:size]


def call_of(planner):
    return _core.Call(0, 1, planner.layout_hash, 0, False)


def sort_routes(routes, capacity=0):
    """Each route's row in a dispatch with one row per route, as C++ callers can make it."""
    physical = routes.reroute()
    rows = torch.empty_like(physical, dtype=torch.int32)
    if isinstance(routes, GpuRoutes):
        scratch = routes._allocate_sort_scratch(physical)
        routes._kernels.sort(view(physical), capacity, view(scratch), view(rows), stream())
    else:
        _core.sort_routes(routes.topology, view(physical), capacity, view(rows))
    return rows


def order_arrivals(routes, capacity=0):
    """The rows that arrive in such a dispatch, sorted by slot."""
    topology, plan = routes.topology, routes.plan
    row_count = 2 * topology.ranks * capacity or int(plan.slot_tokens[routes.rank].sum())
    order = routes.ids.new_empty(row_count, 1, dtype=torch.int32)
    if isinstance(routes, GpuRoutes):
        routes._kernels.order_by_slot(capacity, view(order), stream())
    else:
        _core.order_by_slot(topology, plan.arrivals(routes.rank), capacity, view(order))
    return order


class VirtualRanks:
    def __init__(self, mover, topology, weights, sms=2, timeout=30.0, planner=None):
        self.topology, self.planner = topology, planner or Planner(topology)
        self.device_driven = mover == "tile_stream"
        self.home_words = torch.tensor(self.planner.home_words, device=DEVICE)
        self.ring = torch.zeros(1 + topology.experts, dtype=torch.int32, device=DEVICE)
        setup = Setup(mover, topology, parts_of(weights, True), DEVICE, sms)
        self.layout, self.parts = setup.layout(sms if self.device_driven else 1), setup.parts
        self.windows = [aligned_zeros(self.layout.bytes, DEVICE) for _ in range(topology.ranks)]
        flags = (
            []
            if self.device_driven
            else [aligned_zeros(self.layout.bytes, "cpu") for _ in self.windows]
        )

        def build(rank):
            windows, host = (
                list(map(view, group[setup.domain_of(rank)])) for group in (self.windows, flags)
            )
            if self.device_driven:
                return _core.TileStreamMover(
                    self.layout, rank, 0, windows, timedelta(seconds=timeout)
                )
            return _core.CopyEngineMover(
                self.layout, rank, 0, windows, host, timedelta(seconds=timeout), sms
            )

        self.movers = list(map(build, range(topology.ranks)))

    def slots(self, rank, kind):
        """`kind` is "weights" or "gradients"."""
        offset = getattr(self.layout, kind)
        return [
            part.slots_in(self.windows[rank], offset(i), self.topology.spare_slots)
            for i, part in enumerate(self.parts)
        ]

    def routes_of(self, rank, ids):
        if self.device_driven:
            return DeviceDrivenRoutes(
                self.planner, rank, ids, self.home_words, self.ring, self.movers[rank]
            )
        return GpuRoutes(self.planner, rank, ids)

    def plan(self, ids):
        """Each rank's routes, from each rank's ids."""
        routes = [self.routes_of(rank, own) for rank, own in enumerate(ids)]
        own = [rank.report(call_of(self.planner)) for rank in routes]
        reports = [torch.stack(own) for _ in routes]
        if self.device_driven and self.topology.domain_size == self.topology.ranks:
            for stage in range(2):
                for mover, report, out in zip(self.movers, own, reports, strict=True):
                    mover.exchange(
                        view(report), view(out.zero_()), stream(), _core.Stages(stage, stage + 1)
                    )
        for rank, gathered in zip(routes, reports, strict=True):
            rank.settle(gathered)
        return routes

    def start(self, method, routes, tensors, stages, tag=0):
        plan = (view(routes.workspace), len(tensors[0])) if self.device_driven else (routes.plan,)
        return getattr(self.movers[routes.rank], method)(
            *plan, byte_views(tensors), tag, stream(), _core.Stages(*stages)
        )

    def transfer(self, method, routes, tensors):
        """`method` is "move_weights" or "return_gradients"; `tensors` has each rank's own."""
        for stage in range(_core.Stages.count(self.topology) if method == "move_weights" else 3):
            tickets = [
                self.start(method, *pair, (stage, stage + 1))
                for pair in zip(routes, tensors, strict=True)
            ]
            for mover, ticket in zip(self.movers, tickets, strict=True):
                mover.wait(ticket, stream())


def on_the_cpu(planner, ids):
    """The same routes as CPU ranks make them."""
    routes = [CpuRoutes(planner, rank, own.cpu()) for rank, own in enumerate(ids)]
    reports = torch.stack([rank.report(call_of(planner)) for rank in routes])
    for rank in routes:
        rank.settle(reports)
    return routes
