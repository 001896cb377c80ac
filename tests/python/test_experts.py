"""`Experts` computes what a single process computes, however it is used."""

import copy
from contextlib import nullcontext
from itertools import groupby
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from harness import (
    HIDDEN,
    TOP_K,
    Twins,
    assert_close,
    batch,
    borrowed_routes,
    dense,
    full_weights,
    leaves,
    on_ranks,
    summed,
)
from trimtab.torch import Experts, shared_memory


def two_layers_in_flight(experts, options):
    pair = [Twins(experts, seed, **options) for seed in (0, 1)]
    calls = []
    for step in range(3):
        # Ranks have different numbers of tokens, and take turns to have none.
        tokens = 45 * ((dist.get_rank() + step) % dist.get_world_size())
        for index, twins in enumerate(pair):
            inputs = batch(experts, step + index, tokens, twins.dtype)
            calls.append((twins, inputs, twins.layer(*inputs)))
            assert borrowed_routes(twins.layer.last_plan) > 0
    for twins, inputs, y in calls[::2] + calls[::-2]:
        twins.check_step(*inputs, y)
    for twins in pair:
        twins.check_weight_gradients()


@pytest.mark.parametrize(
    ("ranks", "experts", "options"),
    [
        pytest.param(2, 8, {}, id="float32", marks=pytest.mark.gpu_check),
        pytest.param(2, 8, {"dtype": torch.bfloat16}, id="bfloat16", marks=pytest.mark.gpu_check),
        pytest.param(3, 7, {"spare_slots": 2}, id="uneven"),
        pytest.param(4, 2, {}, id="fewer-experts-than-ranks"),
        pytest.param(4, 8, {"domain_size": 2}, id="two-domains", marks=pytest.mark.gpu_check),
        pytest.param(3, 6, {"home": [2, 0, 1, 1, 0, 2]}, id="given-homes"),
        pytest.param(
            2,
            8,
            {"capacity": 45 * TOP_K, "dtype": torch.bfloat16},
            id="static-shapes",
            marks=pytest.mark.gpu_check,
        ),
    ],
)
def test_matches_a_single_process(mover, ranks, experts, options):
    on_ranks(ranks, two_layers_in_flight, experts, {"mover": mover, "sms": 2, **options})


@pytest.mark.gpu_check
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs several GPUs")
@pytest.mark.parametrize("name", ["copy_engine", "tile_stream", "distributed"])
def test_on_all_gpus_over_nccl(name):
    ranks = torch.cuda.device_count()
    on_ranks(ranks, two_layers_in_flight, 4 * ranks, {"mover": name, "dtype": torch.bfloat16})


def without_balancing(mover):
    twins = Twins(5, policy="none", mover=mover, sms=2)
    twins.check_step(*batch(5, 0))
    twins.check_weight_gradients()
    assert twins.layer.last_plan.copies == 0


@pytest.mark.parametrize("ranks", [1, 3])
def test_without_balancing(mover, ranks):
    on_ranks(ranks, without_balancing, mover)


def padding(mover):
    twins = Twins(4, mover=mover, sms=2)
    x, ids, gates = batch(4, 0)
    twins.check_step(x, torch.full_like(ids, -1), gates)
    assert not twins.layer.last_plan.slot_tokens.any()
    twins.check_weight_gradients()

    mask = torch.arange(len(x), device=x.device) < 40
    junk = [
        t.detach().where(mask[:, None], value)
        for t, value in ((x, torch.nan), (ids, 99), (gates, torch.nan))
    ]
    y = twins.layer(*(t.view(2, 30, -1) for t in junk), mask.view(2, 30))
    assert twins.layer.last_plan.slot_tokens.sum() == summed((ids[:40] >= 0).sum()).item()
    twins.check_step(x.detach(), ids.where(mask[:, None], -1), gates.detach(), y.view(60, HIDDEN))
    twins.check_weight_gradients()


def test_padding_costs_nothing_and_spoils_nothing(mover):
    on_ranks(2, padding, mover)


def changing_weights(mover):
    twins = Twins(4, mover=mover, sms=2)
    ours = torch.optim.AdamW(twins.layer.parameters(), lr=0.05, eps=1e-3, fused=True)
    reference = torch.optim.AdamW(twins.weights, lr=0.05, eps=1e-3)
    for _ in range(3):
        # The same batch, and so the same plan: a copy kept from last time would look right.
        twins.check_balanced_step()
        for weight in twins.weights:
            weight.grad = summed(weight.grad)
        for optimizer in (ours, reference):
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            twins.layer(*batch(4, 0))
        for weight in (*twins.layer.parameters(), *twins.weights):
            weight.data = 0.9 * weight.data
    for trained, expected in zip(twins.layer.full_weights().values(), twins.weights, strict=True):
        assert_close(trained, expected)


@pytest.mark.gpu_check
def test_no_stale_copy_is_used(mover):
    on_ranks(2, changing_weights, mover)


def called_twice(mover, reentrant):
    twins, plans = Twins(6, mover=mover, sms=2), []
    (x, first, gates), (_, second, _) = batch(6, 0), batch(6, 1)

    def block(x, gates):
        for ids in (first, second):
            x = x + twins.layer(x, ids, gates)
            plans.append(twins.layer.last_plan)
        return x.square()

    y = (
        block(x, gates)
        if reentrant is None
        else checkpoint(block, x, gates, use_reentrant=reentrant)
    )
    y.square().sum().backward()
    dense_x, dense_gates = leaves(x, gates)
    hidden = dense_x + dense(dense_x, first, dense_gates, *twins.weights)
    (hidden + dense(hidden, second, dense_gates, *twins.weights)).square().square().sum().backward()
    assert_close(x.grad, dense_x.grad)
    twins.check_weight_gradients()
    assert plans[0] != plans[1]
    assert plans[2:] == ([] if reentrant is None else plans[:2])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_layer_called_twice_and_recomputed(mover, reentrant):
    on_ranks(3, called_twice, mover, reentrant)


def hooks(mover):
    twins, seen = Twins(4, mover=mover, sms=2), []
    twins.layer.down_proj.register_hook(lambda gradient: seen.append(gradient.clone()))
    twins.check_balanced_step()
    assert_close(seen[0], summed(twins.weights[1].grad)[twins.layer.balancer.home_experts])


def test_a_gradient_is_complete_when_a_hook_sees_it(mover):
    on_ranks(2, hooks, mover)


def partial_gradients(mover):
    twins = Twins(4, mover=mover, sms=2)
    x, ids, gates = batch(4, 0)
    # Nothing waits for this gradient return.
    torch.autograd.grad(twins.layer(x, ids, gates).sum(), x)
    twins.check_step(x.detach() if dist.get_rank() else x, ids, gates)
    twins.check_weight_gradients()

    for parameter in twins.layer.parameters():
        before = parameter.grad.clone()
        parameter.requires_grad_(False)
        twins.check_step(*batch(4, 1))
        assert torch.equal(parameter.grad, before)


def test_any_subset_of_gradients(mover):
    on_ranks(2, partial_gradients, mover)


def inference(mover):
    weights, (x, ids, gates) = full_weights(4), batch(4, 0)
    with torch.inference_mode():
        layer = Experts.from_full(*weights, trainable=False, mover=mover, sms=2, cost_model=None)
        y = layer(x, ids.int(), gates)
    assert_close(y, dense(x.double(), ids, gates.double(), *leaves(*weights)))
    assert borrowed_routes(layer.last_plan) > 0
    assert (
        layer.balancer.slot_bytes
        < Experts.from_full(*weights, mover=mover, sms=2).balancer.slot_bytes
    )


def test_inference(mover):
    on_ranks(2, inference, mover)


def twice_the_same(mover):
    runs = []
    for _ in range(2):
        layer = Experts.from_full(
            *full_weights(4, dtype=torch.bfloat16), mover=mover, sms=2, cost_model=None
        )
        x, ids, gates = batch(4, 0, dtype=torch.bfloat16)
        y = layer(x, ids, gates)
        y.square().sum().backward()
        runs.append([y, x.grad, gates.grad, *layer.full_grads().values()])
    assert layer.last_plan.copies > 1
    assert all(map(torch.equal, *runs))


def test_a_run_repeats_bit_for_bit(mover):
    on_ranks(4, twice_the_same, mover)


def as_a_module(mover):
    first, second = (Twins(4, seed, mover=mover, sms=2) for seed in (0, 1))
    assert first.layer.balancer._pool is second.layer.balancer._pool
    first.check_balanced_step()
    assert {name: len(value.local) for name, value in first.layer.state_dict().items()} == {
        "gate_up_proj": 2,
        "down_proj": 2,
    }

    first.layer = copy.deepcopy(first.layer)
    for weight in first.weights:
        weight.grad = None
    first.check_balanced_step(step=1)

    second.layer.bfloat16()
    second.dtype = torch.bfloat16
    second.check_balanced_step()


def test_copying_casting_and_saving_the_module(mover):
    on_ranks(2, as_a_module, mover)


def home_first():
    layer, phases = Experts.from_full(*full_weights(4), cost_model=None), []
    layer.balancer.phase.recorder = mock.Mock(span=lambda name: nullcontext(phases.append(name)))
    layer(*batch(4, 0))
    steps = [phase for phase, _ in groupby(phases) if phase not in ("plan", "load exchange")]
    assert steps == ["weight copy", "dispatch", "compute", "weight copy", "compute", "combine"]


def test_home_experts_compute_before_the_wait_for_copies():
    on_ranks(2, home_first)


def on_hosts(hosts, domain_size, mover):
    shared_memory.find_hosts = lambda group: hosts
    twins = Twins(8)
    assert (twins.layer.balancer.topology.domain_size, twins.layer.balancer.mover) == (
        domain_size,
        mover,
    )
    twins.check_balanced_step()


@pytest.mark.parametrize(
    ("hosts", "domain_size", "mover_name"),
    [
        ([0, 0, 0, 0], 4, "shared_memory"),
        ([0, 0, 2, 2], 2, "shared_memory"),
        ([0, 0, 0, 3], 3, "shared_memory"),
        ([0, 1, 2, 3], 4, "distributed"),
        ([0, 1, 0, 1], 4, "distributed"),
    ],
)
def test_domains_follow_the_hosts(hosts, domain_size, mover_name):
    on_ranks(4, on_hosts, hosts, domain_size, mover_name)


def in_subgroups(mover):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    weights, (x, ids, gates) = full_weights(4), batch(4, 0)
    layer, reference = (
        Experts.from_full(*weights, group=group, mover=mover, sms=2, cost_model=None),
        leaves(*weights),
    )
    layer(x, ids, gates).sum().backward()
    dense(x.double(), ids, gates.double(), *reference).sum().backward()
    dist.all_reduce(reference[0].grad, group=group)
    assert_close(layer.full_grads()["gate_up_proj"], reference[0].grad)
    assert borrowed_routes(layer.last_plan) > 0


def test_in_subgroups(mover):
    on_ranks(4, in_subgroups, mover)
