"""The fused activations match PyTorch in float64, alone and inside a balanced layer."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import dropout, gelu, glu, relu

import target
from harness import (
    HIDDEN,
    WIDTH,
    assert_close,
    batch,
    borrowed_routes,
    full_weights,
    leaves,
    on_ranks,
    randn,
    summed,
)
from trimtab.torch import Activation, Experts
from trimtab.torch.activation import ActivationInputs, FusedActivation, RouterWeights
from trimtab.torch.grouped_gemm import PerSlotGemm

# No input equals these limits, where PyTorch releases differ on the gradient.
ACTIVATIONS = {
    "swiglu": (Activation(), True),
    "clamped swiglu": (Activation(limit=1.01), True),
    "gpt-oss": (Activation(alpha=1.702, limit=1.51, up_offset=1.0, interleaved=True), True),
    "geglu": (Activation("gelu_tanh"), True),
    "relu squared": (Activation("relu_squared"), False),
}


def apply_reference(activation, is_gated, values):
    if not is_gated:
        gate, up = values, None
    elif activation.interleaved:
        gate, up = values[..., ::2], values[..., 1::2]
    else:
        gate, up = values.chunk(2, -1)
    gate = gate.clamp(max=activation.limit)
    result = {
        "silu": lambda: gate * (activation.alpha * gate).sigmoid(),
        "gelu_tanh": lambda: gelu(gate, approximate="tanh"),
        "relu_squared": lambda: relu(gate).square(),
    }[activation.function]()
    if up is None:
        return result
    return result * (up.clamp(-activation.limit, activation.limit) + activation.up_offset)


def make_indices(*values):
    return torch.tensor(values, dtype=torch.int32, device=target.DEVICE)


@pytest.mark.all_backends
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_kernel_matches_pytorch(name, dtype, has_bias):
    activation, is_gated = ACTIVATIONS[name]
    fused, row_routes = FusedActivation(activation, is_gated), make_indices(4, 0, 5, 2, 1, -1)
    group, slots = PerSlotGemm(make_indices(2, 2, 5), [2, 0, 3]), make_indices(0, 0, 2, 2, 2)
    for width in (1, 50, 328):
        inner_width = width * (1 + is_gated)
        values, bias = (
            3 * randn(0, 6, inner_width, dtype=dtype),
            randn(1, 3, inner_width, dtype=dtype),
        )
        weights, grad_output = randn(2, 3, 2), randn(3, 6, width, dtype=dtype)
        router_weights = RouterWeights(weights, row_routes, weights.new_zeros(7))
        inputs = ActivationInputs(values, bias if has_bias else None, router_weights, group)
        output = fused.forward(inputs)
        recomputed, grad_values = fused.backward(inputs, grad_output.clone())

        reference_values, reference_weights = leaves(values[:5], weights.flatten())
        biased = reference_values + has_bias * bias[slots]
        expected = (
            apply_reference(activation, is_gated, biased) * reference_weights[row_routes[:5], None]
        )
        expected.backward(grad_output[:5].double())
        assert torch.equal(recomputed[:5], output[:5])
        assert_close(output[:5], expected, dtype)
        assert_close(grad_values[:5], reference_values.grad, dtype)
        assert_close(router_weights.gradient[:-1], reference_weights.grad)


@pytest.mark.all_backends
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_kernel_is_accurate_at_every_magnitude_and_propagates_nan(name):
    activation = ACTIVATIONS[name][0]
    magnitudes = torch.logspace(-6, 9, 200, device=target.DEVICE)
    special = magnitudes.new_tensor([0, math.nan])
    values = torch.cat([magnitudes, -magnitudes, special])[None]
    inputs = ActivationInputs(values, None, None, PerSlotGemm(make_indices(1), [1]))
    output, gradient = FusedActivation(activation, False).backward(inputs, torch.ones_like(values))
    (reference,) = leaves(values)
    expected = apply_reference(activation, False, reference)
    expected.sum().backward()
    assert_elements_close = partial(
        torch.testing.assert_close, rtol=5e-6, atol=2e-6, equal_nan=True
    )
    assert_elements_close(output.double(), expected)
    assert_elements_close(gradient[values.isfinite()].double(), reference.grad[values.isfinite()])


def check_layers(mover, options):
    dtype = options.pop("dtype", torch.float32)
    for activation, is_gated in ACTIVATIONS.values():
        if dtype == torch.bfloat16:
            # Rounding would move some values across a clamp, where the gradient jumps.
            activation = replace(activation, limit=math.inf)
        inner_width, function = (
            WIDTH * (1 + is_gated),
            partial(apply_reference, activation, is_gated),
        )
        shapes = [(HIDDEN, inner_width), (WIDTH, HIDDEN), (inner_width,), (HIDDEN,)]
        weights = [randn(seed, 5, *shape, dtype=dtype) / 4 for seed, shape in enumerate(shapes)]
        x, ids, topk_weights = batch(5, 0, dtype=dtype)
        references = leaves(x, topk_weights, *weights)
        dense_x, dense_topk_weights, first, second, first_bias, second_bias = references
        activated = function(torch.einsum("th,ehi->tei", dense_x, first) + first_bias)
        outputs = torch.einsum("tei,eih->teh", activated, second) + second_bias
        chosen = (ids[..., None] == torch.arange(5, device=ids.device)).double()
        expected = torch.einsum("tk,tke,teh->th", dense_topk_weights, chosen, outputs)
        expected.square().sum().backward()
        for given in (activation, function):
            layer = Experts.from_full(
                *weights[:2],
                biases=weights[2:],
                activation=given,
                gated=is_gated,
                transposed=True,
                mover=mover,
                sms=2,
                cost_model=None,
                **options,
            )
            x.grad = topk_weights.grad = None
            y = layer(x, ids, topk_weights)
            y.float().square().sum().backward()
            assert borrowed_routes(layer.last_plan) > 0 or dist.get_world_size() == 1
            actual = [y, x.grad, topk_weights.grad, *layer.full_grads().values()]
            expected_tensors = [expected, dense_x.grad, dense_topk_weights.grad]
            expected_tensors += [summed(reference.grad) for reference in references[2:]]
            for pair in zip(actual, expected_tensors, strict=True):
                assert_close(*pair, dtype)


@pytest.mark.parametrize(
    ("rank_count", "options"),
    [
        pytest.param(2, {}, id="float32"),
        pytest.param(2, {"two_phase": True}, id="two-phase"),
        pytest.param(1, {"dtype": torch.bfloat16}, id="one-rank", marks=pytest.mark.gpu_check),
        pytest.param(
            2,
            {"dtype": torch.bfloat16, "capacity": 180},
            id="static-shapes",
            marks=pytest.mark.gpu_check,
        ),
    ],
)
def test_fused_and_custom_activations_with_biases_in_a_layer(mover, rank_count, options):
    on_ranks(rank_count, check_layers, mover, options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "swish"}, "function is 'swish', expected one of"),
        ({"limit": None}, "limit is None, expected a number"),
        ({"alpha": torch.ones(())}, "alpha is tensor"),
        ({"interleaved": "False"}, "interleaved is 'False'"),
        ({"limit": 0}, "limit is 0"),
        ({"limit": math.nan}, "limit is nan"),
        ({"up_offset": math.inf}, "up_offset is inf"),
        ({"function": "gelu_tanh", "alpha": 2}, "'gelu_tanh' has no alpha"),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Activation(**options)


def check_custom_activation_with_dropout():
    """The loss is linear in the router weights and in `down_proj`, so either gradient gives it."""
    torch.manual_seed(dist.get_rank())
    weights, (x, ids, topk_weights) = full_weights(4), batch(4, 0)
    for two_phase in (False, True):
        layer = Experts.from_full(
            *weights,
            activation=lambda values: dropout(glu(values.double()), 0.5),
            two_phase=two_phase,
            cost_model=None,
        )
        loss = layer(x, ids, topk_weights).sum()
        grad_weights, grad_down = torch.autograd.grad(loss, (topk_weights, layer.down_proj))
        assert borrowed_routes(layer.last_plan) > 0
        assert_close((grad_weights * topk_weights).sum(), loss, layers=10)
        assert_close(
            summed((grad_down * layer.down_proj).sum().detach()), summed(loss.detach()), layers=10
        )


@pytest.mark.gpu_check
def test_custom_activation_may_be_random_and_return_another_dtype():
    on_ranks(2, check_custom_activation_with_dropout)


def check_wrong_output_shape():
    with pytest.raises(ValueError, match=r"activation returned shape \[\d+, 32\].*16\]"):
        Experts.from_full(*full_weights(4), activation=relu)(*batch(4, 0))


def test_rejects_a_custom_activation_with_the_wrong_output_shape():
    on_ranks(1, check_wrong_output_shape)
