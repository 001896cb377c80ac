"""The routing and row kernels give what the CPU gives, bit for bit."""

import numpy as np
import pytest
import torch

from harness import randn
from trimtab import Planner, Topology, _core
from trimtab.torch import arrays
from trimtab.torch.arrays import view
from trimtab.torch.routes import CpuRoutes, GpuRoutes
from virtual_ranks import DEVICE, call_of, order_arrivals, sort_routes, stream

pytestmark = pytest.mark.kernels

TOPOLOGIES = [
    Topology(64, 256, 1),
    Topology(8, 128, 1),
    Topology(36, 256, 2, 8),
    Topology(5, 3, 3),
    Topology(1, 7),
    Topology(6, 40, 0),
    Topology(72, 144, 2),
    Topology(3, 150, 5),
    Topology(1024, 3000, 1, 512),
]


def planned_on_both(topology, seed, policy="spill", tokens=700, dtype=torch.int64, scale=1):
    random = np.random.default_rng(seed)
    popularity = random.dirichlet(np.full(topology.experts, 10.0 ** random.uniform(-1.5, 0.5)))
    ids = torch.tensor(random.choice(topology.experts, (tokens, 3), p=popularity), dtype=dtype)
    ids[::9, 1] = -1
    prices = _core.Prices(4, 3, 2, 9, 5) if seed % 2 else None
    planner, rank = Planner(topology, policy, cost_model=prices), seed % topology.ranks
    cpu, gpu = CpuRoutes(planner, rank, ids), GpuRoutes(planner, rank, ids.to(DEVICE))
    report = cpu.report(call_of(planner))
    assert torch.equal(gpu.report(call_of(planner)).cpu(), report)

    reports = report.repeat(topology.ranks, 1)
    reports[:, 8 : 8 + topology.experts] = torch.tensor(
        random.multinomial(3 * tokens * scale, popularity, topology.ranks)
    )
    reports[rank] = report
    cpu.settle(reports)
    home_words = torch.tensor(planner.home_words, device=DEVICE)
    no_history = home_words.new_empty(0)
    gpu._kernels.plan(
        planner, view(home_words), view(reports.to(DEVICE)), view(no_history), stream()
    )
    gpu._plan = gpu._kernels.download(stream())
    return cpu, gpu


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_plans_splits_and_routes(topology):
    for seed in range(1 if topology.ranks > 64 else 4):
        cpu, gpu = planned_on_both(topology, seed, dtype=(torch.int64, torch.int32)[seed % 2])
        assert gpu.plan == cpu.plan
        assert (cpu.plan.copies > 0) == (topology.spare_slots > 0)
        assert torch.equal(gpu.split().cpu(), cpu.split())
        assert torch.equal(gpu.slot_tokens().cpu(), cpu.slot_tokens())
        assert torch.equal(gpu.reroute().cpu(), cpu.reroute())


@pytest.mark.parametrize("tokens", [0, 1, 171, 30000])
@pytest.mark.parametrize("static", [False, True])
def test_rows_and_orders(tokens, static):
    cpu, gpu = planned_on_both(Topology(3, 10, 2), 1, tokens=tokens)
    capacity = 3 * tokens + 1 if static else 0
    assert torch.equal(sort_routes(gpu, capacity).cpu(), sort_routes(cpu, capacity))
    assert torch.equal(order_arrivals(gpu, capacity).cpu(), order_arrivals(cpu, capacity))
    assert torch.equal(gpu.sort_by_rank(capacity).cpu(), cpu.sort_by_rank(capacity))
    assert torch.equal(gpu.send_rows.cpu(), cpu.send_rows)
    groups = _core.SlotGroups(first_id=6, slot_count=6, local_count=4, capacity=capacity)
    actual, expected = (
        routes.sort_by_slot(routes.physical_ids, groups, 6 * tokens + 2) for routes in (gpu, cpu)
    )
    assert all(torch.equal(a.cpu(), e) for a, e in zip(actual, expected, strict=True))


def test_loads_too_large_for_32_bit_keys():
    cpu, gpu = planned_on_both(Topology(40, 100, 1), 0, scale=20_000)
    assert gpu.plan == cpu.plan
    assert cpu.plan.imbalance < 1.006 < cpu.plan.imbalance_before


def test_the_none_policy():
    cpu, gpu = planned_on_both(Topology(4, 9, 1), 0, "none")
    assert gpu.plan == cpu.plan


@pytest.mark.parametrize("experts", [5, 64, 77])
def test_ids_from_a_routing_map(experts):
    routing_map = randn(0, 100, experts) > 1.5
    expected = torch.empty(100, 4, dtype=torch.int32)
    _core.ids_from_map(view(routing_map.cpu()), view(expected), None)
    assert torch.equal(arrays.ids_from_map(routing_map, 4).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 50, 72, 2056])
def test_row_operations(dtype, width):
    rows = torch.randperm(30, generator=torch.Generator().manual_seed(0)).int().view(10, 3)
    rows[::3, 2] = -1
    rows = rows.to(DEVICE)
    tokens, routed, weights = (
        randn(0, 10, width, dtype=dtype),
        randn(1, 30, width, dtype=dtype),
        randn(2, 10, 3),
    )
    for name, source, out in [
        ("scatter_rows", tokens, routed),
        ("combine_rows", routed, tokens),
        ("add_rows", routed, tokens),
    ]:
        on_gpu, on_cpu = out.clone(), out.cpu().clone()
        getattr(_core, name)(view(source), view(rows), view(weights), view(on_gpu), stream())
        getattr(_core, name)(
            view(source.cpu()), view(rows.cpu()), view(weights.cpu()), view(on_cpu), None
        )
        assert torch.equal(on_gpu.cpu(), on_cpu)
    expected = (tokens[:, None].double() * routed[rows].double()).sum(2).where(rows >= 0, 0)
    torch.testing.assert_close(
        arrays.dots(tokens, rows, routed).double(), expected, rtol=1e-5, atol=1e-4
    )
