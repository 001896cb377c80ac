import base64
import io
from functools import partial
from unittest import mock

import grpo
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import target
import trimtab
from harness import assert_close, borrowed_routes, can_send, on_ranks
from training import Dense, adam, assert_same_weights, balanced, build, loss_of, whole_batch
from trimtab import Foresight, Planner, Stage, Topology, routing_ids
from trimtab.torch import plan_step
from trimtab.torch.host_pool import HostPoolMover

EXPERTS, LAYERS, STEPS = 9, 3, range(4)
IDS = np.random.default_rng(0).permuted(np.tile(np.arange(8), (5, 2, 1)), axis=2)[..., :2]
WITH_DENSE = np.pad(IDS, ((0, 0), (1, 0), (0, 0)))


def npy_text(array):
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("routing", "options"),
    [
        (npy_text(WITH_DENSE.astype(np.uint8)), {}),
        (
            base64.b64encode(WITH_DENSE.astype("<i4").tobytes()).decode(),
            {"all_layers": 3, "top_k": 2},
        ),
        (
            torch.tensor(np.pad(WITH_DENSE, ((2, 1), (0, 0), (0, 0))), dtype=torch.int16).view(
                2, 4, 3, 2
            ),
            {},
        ),
        (
            torch.nested.nested_tensor(
                [torch.tensor(IDS[:2]), torch.tensor(IDS[2:])], layout=torch.jagged
            ),
            {},
        ),
        ([WITH_DENSE[:4], WITH_DENSE[4:]], {}),
        (list(torch.tensor(IDS).unbind(1)), {}),
        ({"routed_experts": np.tile(IDS, (2, 1, 1)), "mask": np.arange(10) < 5}, {}),
        (np.concatenate([IDS, np.full_like(IDS, 255)]).astype(np.uint8), {}),
        (np.tile(IDS, (1, 2, 1)), {"layers": [2, 3]}),
    ],
    ids=["vLLM", "SGLang", "verl", "jagged", "slime", "Megatron", "mask", "narrowed", "one stage"],
)
def test_routing_as_it_is_handed_over(routing, options):
    ids = routing_ids(routing, **{"layers": 2} | options)
    assert ids[(ids >= 0).any((1, 2))].tolist() == IDS.tolist()


def test_the_missing_last_token_and_wrong_layers():
    assert (routing_ids(IDS, 2, tokens=6)[5] == -1).all()
    with pytest.raises(ValueError, match="3 layers, 2 of them not all zeros, but the model has 1"):
        routing_ids(WITH_DENSE, 1)


@pytest.mark.parametrize("policy", ["spill", "foremoe"])
def test_layouts_are_valid_and_the_update_stays_in_its_nodes(policy):
    random = np.random.default_rng(1)
    for turn in range(60):
        ranks, experts, spare, size = map(int, random.integers((1, 1, 0, 1), (13, 40, 3, 6)))
        planner = Planner(Topology(ranks, experts, spare, size), policy)
        loads = random.poisson(random.lognormal(4, 2, (5, 1, experts)), (5, ranks, experts)).astype(
            np.int32
        )
        home = np.array(trimtab.base_homes(planner, loads))
        assert sorted(home) == sorted(planner.home)
        planner = Planner(planner.topology, policy, home)
        for stage in Stage:
            foresight = Foresight([planner], loads, stage, keep_copies=turn % 2 == 0)
            for step, load in enumerate(loads):
                plan = planner.plan(load, foresight.layout(step, 0))
                rank, slot = np.nonzero(plan.slot_expert >= 0)
                expert = plan.slot_expert[rank, slot]
                assert len(set(zip(rank, expert, strict=True))) == len(rank)
                assert stage == Stage.recompute or (home[expert] // size == rank // size).all()


def test_kept_copies_are_preferred():
    random, planner = np.random.default_rng(2), Planner(Topology(16, 64, 1))
    loads = random.poisson(random.lognormal(3, 1, 64), (20, 16, 64)).astype(np.int32)

    def changes(keep_copies):
        foresight = Foresight([planner], loads, Stage.update, keep_copies)
        layouts = np.array([foresight.layout(step, 0) for step in range(20)])
        assert (
            max(planner.plan(*pair).imbalance for pair in zip(loads, layouts, strict=True)) < 1.02
        )
        return (np.diff(layouts, axis=0) != 0).sum()

    assert changes(True) < changes(False) / 2


def test_sequences_sit_near_their_experts_with_even_tokens():
    random, topology = np.random.default_rng(3), Topology(4, 8, 1, 2)
    sequences = [
        random.integers(0, 2, (random.integers(50, 150), 1, 1)) * 2 + [0, 1] + 4 * (index % 2)
        for index in range(64)
    ]
    batches = trimtab.seat_sequences(sequences, [Planner(topology).home], topology, 2)
    assert sorted(np.ravel(batches)) == list(range(64))
    assert np.mean([np.array(own) % 2 == rank // 2 for rank, own in enumerate(batches)]) > 0.75
    tokens = np.vectorize(lambda index: len(sequences[index]))(batches).sum(2)
    assert tokens.max() < 1.05 * tokens.mean()


def routing_of(step, hot):
    own = slice(dist.get_rank(), None, dist.get_world_size())
    return {
        "routed_experts": [
            whole_batch(EXPERTS, step, layer, hot)[0][own] for layer in range(LAYERS)
        ]
    }


def one_f_one_b(model, call):
    losses = []
    for step in STEPS:
        losses.append(loss_of(model, EXPERTS, step, step, call=call))
        if step:
            losses.pop(0).backward()
    losses.pop().backward()


def rl_steps(options, planning, mover):
    model, expected = (
        build(EXPERTS, layers=LAYERS, mover=mover, sms=2, **options),
        build(EXPERTS, Dense, layers=LAYERS),
    )
    optimizers, call = [adam(model), adam(expected)], partial(checkpoint, use_reentrant=False)
    routing = [routing_of(step, step) for step in STEPS]
    for order in (1, -1):
        schedule = plan_step(model, routing[::order], optimizer=optimizers[0], **planning)
        uses = 2 if order > 0 and target.NAME == "cpu" else 1
        for _ in range(uses):
            with schedule.recompute():
                for step in (*STEPS, 0):
                    dist.all_reduce(loss := loss_of(model, EXPERTS, step, step))
                    assert_close(loss, loss_of(expected, EXPERTS, step, step))
            with schedule.update():
                for _ in range(2):
                    one_f_one_b(model, call)
                    one_f_one_b(expected, call)
                    for optimizer in optimizers:
                        optimizer.step()
                        optimizer.zero_grad()
        assert schedule.counts["calls"] == 2 * uses * len(STEPS) * LAYERS
        assert (schedule.counts["unforeseen_routes"] > 0.1 * schedule.counts["routes"]) == (
            order < 0
        )
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("options", "planning"),
    [({"policy": "foremoe"}, {}), ({}, {}), ({}, {"keep_copies": True})],
    ids=["foremoe", "spill", "kept"],
)
@pytest.mark.gpu_check
def test_right_and_wrong_schedules_train_exactly(options, planning, mover):
    if options and (mover == "tile_stream" or not can_send(3)):
        pytest.skip("foremoe plans on the CPU, and sends its experts point to point")
    on_ranks(3, rl_steps, {"domain_size": 2 if can_send(3) else 3} | options, planning, mover)


def from_the_host_pool():
    model = build(EXPERTS, layers=LAYERS, domain_size=1, spare_slots=1)
    schedule = plan_step(model, [routing_of(0, 0)])
    with mock.patch.object(
        HostPoolMover, "move_weights", autospec=True, side_effect=HostPoolMover.move_weights
    ) as fetch:
        with schedule.recompute():
            assert fetch.call_count == 1
            loss_of(model, EXPERTS, 0)
        assert fetch.call_count == LAYERS
    assert borrowed_routes(model[0].last_plan) > 0
    assert model[0].last_plan.imbalance < model[0].last_plan.imbalance_before - 0.3


def test_recompute_crosses_nodes_and_waits_for_no_gating():
    on_ranks(2, from_the_host_pool)


def stepping_with_a_closure():
    model, expected = (build(EXPERTS, make, layers=LAYERS) for make in (balanced, Dense))
    with plan_step(model, [routing_of(0, 0)] * 2, keep_copies=True).update():
        for each in (expected, model):
            adam(each).step(lambda each=each: loss_of(each, EXPERTS, 0).backward())
        dist.all_reduce(loss := loss_of(model, EXPERTS, 0).detach())
    assert_close(loss, loss_of(expected, EXPERTS, 0))


def test_no_copy_is_kept_from_an_optimizers_closure():
    on_ranks(2, stepping_with_a_closure)


def mismatches():
    model, routing = build(EXPERTS, layers=LAYERS), [routing_of(0, 0)]
    with pytest.raises(ValueError, match="disagree on the number of micro-batches"):
        plan_step(model, routing * (1 + dist.get_rank()))
    with pytest.raises(ValueError, match="the model has 2 MoE layers"):
        plan_step(model[:2], routing)
    with pytest.raises(ValueError, match="policy laer"):
        plan_step(build(EXPERTS, layers=LAYERS, policy="laer"), routing)
    schedule = plan_step(model, routing)
    with pytest.raises(ValueError, match="forward only"), schedule.recompute(), torch.enable_grad():
        loss_of(model, EXPERTS, 0)
    model[0].balancer.move_homes([1] * 4 + [0] * 5, list(model[0].parameters()))
    with pytest.raises(ValueError, match="re-homed or moved after"), schedule.update():
        loss_of(model, EXPERTS, 0)


def test_mismatches_are_named():
    on_ranks(2, mismatches)


def the_example(policy):
    assert max(grpo.differences(3, policy=policy, domain_size=2)) < 1e-4


@pytest.mark.parametrize("policy", ["spill", "foremoe"])
def test_the_example_matches_its_unbalanced_run(policy):
    on_ranks(4, the_example, policy)
