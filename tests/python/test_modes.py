"""Every policy as a way to train."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from own_dispatcher import balanced_layer
from torch.utils.checkpoint import checkpoint

from harness import Twins, assert_close, batch, borrowed_routes, can_send, on_ranks, randn, summed
from training import Dense, adam, assert_same_weights, build, checkpoint_of, loss_of, resume
from trimtab.torch import Balancer, fixed_weights

MODES = {
    "ultraep": {"policy": "ultraep"},
    "feplb": {"policy": "feplb"},
    "two phases": {"two_phase": True},
    "laer": {"policy": "laer"},
    "forecast": {"policy": "forecast"},
    "forecast on shards": {"policy": "forecast", "sharded": True},
    "eplb": {"policy": "eplb"},
}
# FEPLB moves no expert with under 128 routes.
TOKENS = 360


def train(model, optimizer, experts, steps, scope=nullcontext):
    copies = 0
    for step in steps:
        with scope(model):
            loss = loss_of(model, experts, step, step // 20, TOKENS)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        copies += 0 if isinstance(model[0], Dense) else borrowed_routes(model[0].last_plan)
    return copies


def trained_alone(experts, steps, layers):
    model = build(experts, Dense, layers=layers)
    train(model, adam(model), experts, range(steps))
    return model


def every_mode_trains(experts, domain_size, steps, layers):
    expected = trained_alone(experts, steps, layers)
    for name, options in MODES.items():
        if name in ("forecast", "eplb") and not (
            can_send(dist.get_world_size()) or dist.get_backend() == "nccl"
        ):
            continue
        model = build(experts, layers=layers, domain_size=domain_size, **options)
        assert train(model, adam(model), experts, range(steps), fixed_weights) > 0, name
        assert_same_weights(model, expected)


@pytest.mark.parametrize(("ranks", "experts", "domain_size"), [(2, 5, 2), (3, 7, 2), (4, 8, 2)])
def test_fifty_steps_of_adam_match_a_single_process(ranks, experts, domain_size):
    on_ranks(ranks, every_mode_trains, experts, domain_size, 50, 3 if ranks == 2 else 2)


@pytest.mark.kernels
def test_every_mode_on_the_cuda_back_end():
    on_ranks(2, every_mode_trains, 5, 2, 5, 2)


def odd_cases(options):
    for experts, dtype in ((2, torch.float32), (13, torch.bfloat16)):
        twins = Twins(experts, dtype=dtype, spare_slots=2, **options)
        for step in range(6):
            x, ids, gates = batch(experts, step, (0, 300, 200)[(dist.get_rank() + step) % 3], dtype)
            twins.check_step(x if step % 2 else x.detach(), ids, gates)
        twins.check_weight_gradients()
        with torch.inference_mode():
            twins.layer(*batch(experts, 0, dtype=dtype))


@pytest.mark.parametrize(
    "options", [*MODES.values(), {"two_phase": True, "mover": "distributed"}], ids=str
)
def test_few_experts_idle_ranks_and_bfloat16(options):
    on_ranks(3, odd_cases, options)


def recomputation(reentrant):
    """All micro-batches are in flight while layouts change, and two of them are the same."""
    call, steps = partial(checkpoint, use_reentrant=reentrant), [0, 1, 2, 3, 4, 0, 5]
    expected = build(8, Dense)
    sum(loss_of(expected, 8, step, step, TOKENS) for step in steps).backward()
    for options in MODES.values():
        model = build(8, **options)
        needy = lambda layer, x, *rest: call(layer, x.requires_grad_(), *rest)  # noqa: E731
        with fixed_weights(model):
            losses = [loss_of(model, 8, step, step, TOKENS, needy) for step in steps]
        for loss in losses:
            loss.backward()
        assert len(model[0].balancer.history) == len(steps)
        for layer, twin in zip(model, expected, strict=True):
            assert_close(layer.full_grads()["down_proj"], twin.down_proj.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_gets_its_forwards_layout(reentrant):
    on_ranks(2, recomputation, reentrant)


def hand_on(folder, stage, options):
    model = build(7, seed=stage, **options)
    optimizer = adam(model)
    if stage:
        dcp.load(state := checkpoint_of(model, optimizer), checkpoint_id=folder / str(stage - 1))
        resume(model, optimizer, state)
    train(model, optimizer, 7, range(6 * stage, 6 * stage + 6))
    assert_same_weights(model, trained_alone(7, 6 * stage + 6, 2))
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder / str(stage))


def test_checkpoints_move_between_modes(tmp_path):
    for stage, (ranks, mode) in enumerate(
        [(2, "feplb"), (3, "laer"), (2, "forecast on shards"), (3, "eplb")]
    ):
        on_ranks(ranks, hand_on, tmp_path, stage, MODES[mode])


def order_of_work():
    model, events = build(8, layers=3, policy="laer"), []
    for index, layer in enumerate(model):
        span = lambda name, index=index: nullcontext(events.append(f"{name} {index}"))  # noqa: E731
        layer.balancer.phase.recorder = mock.Mock(span=span)
    with fixed_weights(model):
        loss = loss_of(model, 8, 0)
    assert events[0] == "weight copy 0"
    assert events.index("dispatch 0") < events.index("weight copy 1") < events.index("compute 0")
    events.clear()
    loss.backward()
    assert events.index("weight copy 1") < events.index("compute 2")
    waited = [at for at, event in enumerate(events) if event == "gradient return 2"][2]
    assert waited > events.index("compute 1")


def test_shards_are_prefetched_and_returned_under_the_neighbouring_layer():
    on_ranks(2, order_of_work)


def a_scope_leaves_no_copy_behind():
    first, second = (Twins(8, seed, policy="forecast") for seed in (0, 1))
    with fixed_weights(torch.nn.ModuleList([first.layer, second.layer])):
        first.check_step(*batch(8, 0))
    for weight in (*second.layer.parameters(), *second.weights):
        weight.data.mul_(0.5)
    second.check_step(*batch(8, 0))


def test_a_prefetch_does_not_outlive_its_scope():
    on_ranks(2, a_scope_leaves_no_copy_behind)


def with_an_unchanged_dispatcher(mover):
    full = randn(0, 4, 8, 8).requires_grad_()
    own = full.detach()[2 * dist.get_rank() :][:2].clone().requires_grad_()
    balancer = Balancer(4, [own], mover=mover, sms=2, cost_model=None)

    def experts(rows, counts, weights):
        return torch.cat(
            [part @ w for part, w in zip(rows.split(counts), *weights, strict=True)]
        ).tanh()

    for counts in ([[50, 7], [0, 3]], [[0, 0], [900, 800]], [[5, 5], [5, 5]]):
        counts = counts[dist.get_rank()]
        rows, twin = (randn(1, sum(counts), 8).requires_grad_() for _ in range(2))
        ours = balancer.compute_dispatched(rows, counts, [own], experts)
        assert balancer.last_plan.imbalance < 1.01
        expected = experts(twin, counts, [full[2 * dist.get_rank() :][:2]])
        (ours.square().sum() + expected.square().sum()).backward()
        assert_close(ours, expected)
        assert_close(rows.grad, twin.grad)
    assert len(balancer.history) == 3
    assert_close(own.grad, summed(full.grad)[2 * dist.get_rank() :][:2])
    with pytest.raises(ValueError, match=r"rank 1: rows has shape \[8, 8\] and counts is \[4, 5\]"):
        balancer.compute_dispatched(own[0], [4, 4 + dist.get_rank()], [own], experts)


@pytest.mark.gpu_check
def test_two_phases_behind_an_unchanged_dispatcher(mover):
    on_ranks(2, with_an_unchanged_dispatcher, mover)


def layouts_in_a_balancer():
    full = randn(0, 4, 8, 8).requires_grad_()
    own = full.detach()[2 * dist.get_rank() :][:2].clone().requires_grad_()
    balancer = Balancer(4, [own], policy="forecast")
    for step in range(6):
        x, ids = randn(step, 40, 8), batch(4, 0, 40)[1].clamp(min=0)
        y, expected = (
            balanced_layer(balancer, own, x, ids),
            torch.einsum("th,tkhg->tg", x, full[ids]),
        )
        (y.square().sum() + expected.square().sum()).backward()
    assert borrowed_routes(balancer.last_plan) > 0
    assert_close(own.grad, summed(full.grad)[2 * dist.get_rank() :][:2])


def test_a_balancer_takes_any_layout():
    on_ranks(2, layouts_in_a_balancer)
