"""Bad input and failing peers end in an error that names the cause, on every rank."""

import os
import re
import signal
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness import Twins, batch, full_weights, on_ranks
from trimtab import PeerError
from trimtab.torch import Activation, Balancer, Experts

# Each changes rank 1's (x, ids, gates).
BAD_INPUTS = [
    (lambda x, ids, gates: (x[:, :5], ids, gates), ValueError, r"rank 1: x has shape \[60, 5\]"),
    (
        lambda x, ids, gates: (x.double(), ids, gates),
        TypeError,
        "rank 1: x has dtype torch.float64",
    ),
    (lambda x, ids, gates: (None, ids, gates), TypeError, "rank 1: x is a NoneType"),
    (
        lambda x, ids, gates: (x, ids.float(), gates),
        TypeError,
        "rank 1: topk_ids has dtype torch.float32",
    ),
    (lambda x, ids, gates: (x, ids[:, 0], gates), ValueError, r"rank 1: topk_ids has shape \[60\]"),
    (
        lambda x, ids, gates: (x, ids, gates[:7]),
        ValueError,
        r"rank 1: topk_weights has shape \[7, 3\]",
    ),
    (lambda x, ids, gates: (x, ids, gates, ids), ValueError, r"rank 1: mask is torch.int64"),
    (
        lambda x, ids, gates: (x, ids.clamp(min=4), gates),
        ValueError,
        "rank 1 has expert id 4; expected 0 to 3",
    ),
    (lambda x, ids, gates: (x, ids - 1, gates), ValueError, "rank 1 has expert id -2"),
    (
        lambda x, ids, gates: (x, ids.clamp(min=2**32), gates),
        ValueError,
        "rank 1 has expert id 4294967296",
    ),
]


def bad_inputs(mover):
    twins = Twins(4, mover=mover, sms=2)
    for spoil, error, message in BAD_INPUTS:
        inputs = batch(4, 0)
        with pytest.raises(error, match=message):
            twins.layer(*(spoil(*inputs) if dist.get_rank() == 1 else inputs))
    with torch.set_grad_enabled(dist.get_rank() == 0), pytest.raises(ValueError, match="grad mode"):
        twins.layer(*inputs)
    assert all(map(torch.equal, twins.layer.full_weights().values(), full_weights(4)))
    twins.check_balanced_step()


def test_bad_input_on_one_rank_raises_on_all_and_harms_nothing(mover):
    on_ranks(3, bad_inputs, mover)


def sticky_error(case, message):
    """`Balancer` has no dispatcher of its own, so by default its host never waits for the GPU."""
    weight, (x, ids, gates) = full_weights(4)[1], batch(4, 0)
    balancer = Balancer(4, [weight], sms=2)
    own_ids = BAD_INPUTS[case][0](x, ids, gates)[1] if dist.get_rank() == 1 else ids
    with suppress(TypeError, PeerError):
        step = balancer.plan(own_ids)
        step.move(weight[:2])
        assert step.compute(lambda home, borrow: home[0].clone()).isnan().all()
    dist.barrier()
    with pytest.raises(PeerError, match=message):
        _ = balancer.plan(ids).plan


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("case", "message"), [(3, "rank 1 refused its input"), (7, "rank 1 has expert id 4")]
)
def test_an_error_found_on_the_gpu_is_sticky(case, message):
    on_ranks(2, sticky_error, case, message)


def check_invalid_id_on_one_rank():
    layer, (x, ids, gates) = Twins(4, dtype=torch.bfloat16).layer, batch(4, 0, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="x has shape"):
        layer(x[:, :5], ids, gates)
    y = layer(x, ids + 1, gates)
    y.sum().backward()
    assert all(tensor.isnan().all() for tensor in (y, x.grad, layer.down_proj.grad))
    with pytest.raises(PeerError, match="rank 0 has expert id 4"):
        layer(x, ids, gates)


@pytest.mark.kernels
def test_invalid_id_without_host_synchronization_gives_nan_then_raises():
    on_ranks(1, check_invalid_id_on_one_rank)


def over_capacity(mover):
    layer = Twins(4, mover=mover, sms=2, capacity=20, dtype=torch.bfloat16).layer
    inputs, outputs = batch(4, 0, dtype=torch.bfloat16), []
    with pytest.raises((OverflowError, PeerError), match=r"routes for one peer.* capacity"):  # noqa: PT012
        # Only the GPU may know at first; it then poisons the output.
        outputs.append(layer(*inputs).cpu())
        layer(*inputs)
    assert all(y.isnan().all() for y in outputs)


@pytest.mark.gpu_check
def test_exceeding_the_capacity_never_drops_a_token(mover):
    on_ranks(2, over_capacity, mover)


def disagreement():
    odd = dist.get_rank() == 1
    gate_up, down = full_weights(4)
    for weights, options, error, message in [
        (
            (gate_up, down),
            {"policy": "none", "spare_slots": 1},
            ValueError,
            "policy: rank 0 has spill, rank 1 has none",
        ),
        ((gate_up, down), {"activation": Activation(limit=7)}, ValueError, "limit=inf.*limit=7"),
        ((gate_up, down), {"activation": "silu"}, TypeError, "rank 1: activation is 'silu'"),
        ((gate_up, down), {"spare_slots": 3}, ValueError, "spare_slots=1.*spare_slots=3"),
        ((gate_up, down), {"home": [1, 1, 0, 0]}, ValueError, r"home: .* \[1, 1, 0, 0\]"),
        ((gate_up, down), {"policy": "best"}, ValueError, "rank 1: unknown policy 'best'"),
        ((gate_up, down), {"mover": "distributed"}, ValueError, "disagree on mover"),
        ((gate_up[:2], down[:2]), {}, ValueError, "experts=4.*experts=2"),
        ((gate_up.bfloat16(), down.bfloat16()), {}, ValueError, "float32.*bfloat16"),
        ((gate_up, down.mT), {}, ValueError, r"rank 1: .* down_proj has shape \[4, 16, 32\]"),
        ((gate_up.half(), down.half()), {}, TypeError, "rank 1: .*float16"),
    ]:
        with pytest.raises(error, match=message):
            Experts.from_full(*(weights if odd else (gate_up, down)), **(options if odd else {}))

    layers = [Experts.from_full(gate_up, down) for _ in range(2)]
    with pytest.raises(ValueError, match=r"rank 1 called layer \d+ while rank 0 called layer"):
        layers[odd](*batch(4, 0))
    layer = Experts.from_full(gate_up, down).to(torch.bfloat16 if odd else torch.float32)
    with pytest.raises(ValueError, match="disagree on a change of dtype"):
        layer(*batch(4, 0))


def test_ranks_that_disagree_all_say_on_what():
    on_ranks(2, disagreement)


def failing_peer(mover, phase, stall, verdict):
    layer = Twins(4, mover=mover, sms=2).layer

    def fail_in(name):
        if name == phase:
            time.sleep(60) if stall else os._exit(0)
        return nullcontext()

    if dist.get_rank() == 1:
        layer.balancer.phase.recorder = mock.Mock(span=fail_in)
    try:
        for _ in range(2):
            layer(*batch(4, 0)).sum().backward()
    except PeerError as error:
        Path(verdict).write_text(str(error))
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("phase", "stall", "message"),
    [
        ("load exchange", True, "rank 0, layer 0, load exchange"),
        ("load exchange", False, "rank 0, layer 0, load exchange"),
        ("dispatch", False, "rank 0, layer 0, dispatch"),
        ("gradient return", True, "rank 0, layer 0, (combine|gradient return)"),
    ],
)
def test_a_peer_that_dies_or_stalls_is_an_error(mover, phase, stall, message, tmp_path):
    with pytest.raises(PeerError, match="rank 0 failed"):
        on_ranks(2, failing_peer, mover, phase, stall, tmp_path / "verdict", timeout=2)
    assert re.match(message, (tmp_path / "verdict").read_text())
