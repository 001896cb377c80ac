"""Both GPU movers with all their ranks on one GPU."""

import pytest
import torch

import target
from harness import assert_close, randn
from trimtab import PeerError, Topology
from trimtab.torch import arrays
from trimtab.torch.arrays import view
from virtual_ranks import DEVICE, VirtualRanks, on_the_cpu, order_arrivals, sort_routes, stream

pytestmark = pytest.mark.kernels


def skewed_ids(topology, step, tokens=50):
    popularity = torch.ones(topology.experts)
    popularity[5 * step % topology.experts] = topology.experts * 3 / (1 + step % 3)
    random = torch.Generator().manual_seed(step)
    ids = torch.multinomial(
        popularity, topology.ranks * tokens * 2, replacement=True, generator=random
    )
    return ids.view(topology.ranks, tokens, 2).to(DEVICE)


def homes(ranks, full):
    return [
        [tensor[ranks.planner.home == rank] for tensor in full]
        for rank in range(ranks.topology.ranks)
    ]


def test_eight_ranks_match_a_dense_layer(mover):
    topology, width = Topology(8, 16, 1), 24
    weight = randn(0, 16, width, width)
    ranks = VirtualRanks(mover, topology, [weight])
    for step in range(2):
        ids, x, gates = skewed_ids(topology, step), randn(step, 8, 50, width), randn(step, 8, 50, 2)
        routes, own = ranks.plan(ids), homes(ranks, [weight])
        plan = on_the_cpu(ranks.planner, ids)[0].plan
        assert plan.copies > 3
        assert all(rank.plan == plan for rank in routes)
        ranks.transfer("move_weights", routes, own)

        rows = [sort_routes(rank) for rank in routes]
        sent = [
            arrays.scatter(x[r], rows[r], x.new_empty(100, width)).split(
                plan.split(r).sum(1).tolist()
            )
            for r in range(8)
        ]
        results, gradients = [], []
        for rank in range(8):
            arrived = torch.cat([parts[rank] for parts in sent])
            order, counts = order_arrivals(routes[rank]), plan.slot_tokens[rank].tolist()
            by_slot = arrays.combine(arrived, order).split(counts)
            out = torch.cat(
                [
                    x @ w
                    for x, w in zip(
                        by_slot, [*own[rank][0], *ranks.slots(rank, "weights")[0]], strict=True
                    )
                ]
            )
            results.append(
                arrays.scatter(out, order, torch.empty_like(out)).split(
                    plan.arrivals(rank).sum(1).tolist()
                )
            )
            gradient = torch.stack([x.T @ x for x in by_slot])
            ranks.slots(rank, "gradients")[0].copy_(gradient[2:])
            gradients.append([gradient[:2]])
        ranks.transfer("return_gradients", routes, gradients)

        y = torch.stack(
            [
                arrays.combine(torch.cat([parts[r] for parts in results]), rows[r], gates[r])
                for r in range(8)
            ]
        )
        chosen = (ids[..., None] == torch.arange(16, device=DEVICE)).double()
        assert_close(
            y,
            torch.einsum(
                "rtk,rtke,rth,ehi->rti", gates.double(), chosen, x.double(), weight.double()
            ),
        )
        assert_close(
            torch.cat([g[0] for g in gradients]),
            torch.einsum("rtke,rth,rti->ehi", chosen, x.double(), x.double()),
        )


def large_experts(experts, step):
    """Several chunks of several tiles for either mover, and sizes that suit no wide access."""
    return [
        randn(step, experts, 1_200_000),
        randn(step + 1, experts, 77, dtype=torch.bfloat16),
        randn(step + 2, experts, 3),
    ]


def check_copies(ranks, plan, full):
    for rank in range(ranks.topology.ranks):
        for slot, expert in enumerate(plan.slot_expert[rank, ranks.topology.home_slots :]):
            for slots, tensor in zip(ranks.slots(rank, "weights"), full, strict=True):
                assert expert < 0 or torch.equal(slots[slot], tensor[expert])


@pytest.mark.parametrize("topology", [Topology(5, 5, 1), Topology(7, 4, 2, 4)], ids=str)
def test_relays_and_sums_are_exact(mover, topology):
    ranks = VirtualRanks(mover, topology, large_experts(1, 0))
    for step in range(2):
        full = large_experts(topology.experts, step)
        routes, own = ranks.plan(skewed_ids(topology, step)), homes(ranks, full)
        plan = routes[0].plan
        assert plan.copies > 1
        ranks.transfer("move_weights", routes, own)
        check_copies(ranks, plan, full)

        expected = [tensor.float().clone() for tensor in full]
        for rank in range(topology.ranks):
            for slots, total in zip(ranks.slots(rank, "gradients"), expected, strict=True):
                slots.copy_(randn(rank, *slots.shape))
                for gradient, expert in zip(
                    slots, plan.slot_expert[rank, topology.home_slots :], strict=True
                ):
                    total[expert] += gradient if expert >= 0 else 0
        ranks.transfer("return_gradients", routes, own)
        for part, total in enumerate(expected):
            assert torch.equal(
                torch.cat([tensors[part] for tensors in own]), total.to(full[part].dtype)
            )


@pytest.mark.parametrize(
    ("method", "rank", "message"),
    [
        ("move_weights", 0, "weight copy: timed out waiting for rank 1"),
        ("move_weights", 1, "weight copy: timed out waiting for rank 0"),
        ("return_gradients", 0, "gradient return: timed out waiting for rank 1"),
    ],
)
def test_a_wait_for_an_absent_peer_ends_and_poisons(mover, method, rank, message):
    topology, full = Topology(2, 2, 1), [randn(0, 2, 1000)]
    ranks = VirtualRanks(mover, topology, full, timeout=0.2)
    routes, output = ranks.plan(skewed_ids(topology, 0)), randn(0, 999)
    ranks.movers[rank].poison(view(output), stream())
    assert output.isfinite().all()

    own = homes(ranks, full)[rank]
    ranks.movers[rank].wait(ranks.start(method, routes[rank], own, (0, 99)), stream())
    assert own[0].isnan().all() == (method == "return_gradients")
    rows = torch.zeros(1, 1, dtype=torch.int32, device=DEVICE)
    assert arrays.combine(full[0], rows, alarm=ranks.movers[rank].alarm).isnan().all()
    for each in ranks.movers:
        each.poison(view(output.zero_()), stream())
        assert output.isnan().all()
        with pytest.raises(PeerError, match=message):
            each.check()


def test_waiting_for_a_replica_does_not_delay_later_work(mover):
    topology, full = Topology(2, 2, 1), [randn(0, 2, 1000)]
    ranks = VirtualRanks(mover, topology, full, timeout=10)
    routes, own = ranks.plan(skewed_ids(topology, 0)), homes(ranks, full)
    later_work = lambda: full[0].sum().item()  # noqa: E731
    # Loading a kernel for the first time would wait for the GPU.
    expected = later_work()
    ticket = ranks.start("move_weights", routes[1], own[1], (0, 99))
    assert later_work() == expected
    ranks.movers[0].wait(ranks.start("move_weights", routes[0], own[0], (0, 99)), stream())
    ranks.movers[1].wait(ticket, stream())
    check_copies(ranks, routes[0].plan, full)
    ranks.movers[1].check()


needs_emulator = pytest.mark.skipif(target.NAME != "emulated", reason="it injects CUDA errors")


@needs_emulator
@pytest.mark.parametrize("fault", ["old driver", "batch copy"])
def test_falls_back_to_plain_copies_if_batch_copies_fail_at_set_up(fault, monkeypatch):
    monkeypatch.setenv("TRIMTAB_EMULATED_FAULT", fault)
    topology, full = Topology(2, 2, 1), [randn(0, 2, 1000)]
    ranks = VirtualRanks("copy_engine", topology, full)
    routes = ranks.plan(skewed_ids(topology, 0))
    ranks.transfer("move_weights", routes, homes(ranks, full))
    assert routes[0].plan.copies == 1
    check_copies(ranks, routes[0].plan, full)


@needs_emulator
def test_an_error_while_enqueueing_aborts_the_domain(monkeypatch):
    topology, full = Topology(2, 2, 1), [randn(0, 2, 1000)]
    ranks = VirtualRanks("copy_engine", topology, full)
    routes, own = ranks.plan(skewed_ids(topology, 0)), homes(ranks, full)
    ticket = ranks.start("move_weights", routes[1], own[1], (0, 99))
    monkeypatch.setenv("TRIMTAB_EMULATED_FAULT", "batch copy")
    with pytest.raises(RuntimeError, match="cudaMemcpyBatchAsync"):
        ranks.start("move_weights", routes[0], own[0], (0, 99))
    ranks.movers[1].wait(ticket, stream())
    with pytest.raises(PeerError, match="weight copy: rank 0 failed"):
        ranks.movers[1].check()


def test_a_load_that_overflows_gives_an_empty_plan_and_an_error():
    ranks = VirtualRanks("tile_stream", Topology(2, 4, 1), [randn(0, 1, 4)])
    routes = ranks.routes_of(0, skewed_ids(ranks.topology, 0)[0])
    reports = torch.zeros(2, 12, dtype=torch.int32, device=DEVICE)
    reports[:, 8:] = 2**29
    routes.settle(reports)
    assert not routes.slot_tokens().any()
    with pytest.raises(PeerError, match="over 2147483647 routes"):
        _ = routes.plan


@pytest.mark.real_gpu
def test_a_graph_replays_with_changing_loads():
    topology = Topology(8, 16, 1)
    full = [randn(0, 16, 100_000)]
    ranks = VirtualRanks("tile_stream", topology, full)
    ids, own = skewed_ids(topology, 0), homes(ranks, full)

    def step():
        routes = ranks.plan(ids)
        ranks.transfer("move_weights", routes, own)
        return routes, [rank.reroute() for rank in routes]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        routes, physical = step()
    for turn in range(1, 5):
        ids.copy_(skewed_ids(topology, turn))
        graph.replay()
        expected = on_the_cpu(ranks.planner, ids)
        assert routes[turn].plan == expected[0].plan
        assert all(
            torch.equal(ours.cpu(), theirs.reroute())
            for ours, theirs in zip(physical, expected, strict=True)
        )
        check_copies(ranks, expected[0].plan, full)
