"""Finds the fused activation that equals an experts module's own."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from trimtab.torch.activation import Activation, apply_activation


def _get_numbers(module: Any, *names: str) -> list[float]:
    values = (getattr(module, name, None) for name in names)
    return [value for value in values if isinstance(value, int | float) and 0 < value < math.inf]


def _list_candidates(module: Any) -> Iterator[Activation]:
    """Yield the activations that the module's attributes suggest, the simplest first."""
    limits = [math.inf, *_get_numbers(module, "limit", "swiglu_limit")]
    alphas = [1.0, *_get_numbers(module, "alpha", "swiglu_alpha")]
    for limit, up_offset, interleaved in product(limits, (0.0, 1.0), (False, True)):
        for alpha in alphas:
            yield Activation("silu", alpha, limit, up_offset, interleaved)
        for function in ("gelu_tanh", "relu_squared"):
            yield Activation(function, 1.0, limit, up_offset, interleaved)


def select_activation(module: Any) -> Activation | Callable[[Tensor], Tensor]:
    """Return a fused activation with the values of the module's own function, or that function.

    Models define their gates in code, so the two are compared on values of every magnitude, in
    training mode and in evaluation mode.
    """
    function: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    if list(module.buffers()) or any(child.state_dict() for child in module.children()):
        return function
    width = module.down_proj.shape[1 if module.is_transposed else 2] * (1 + module.has_gate)
    with torch.device("cpu"), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(256, width, generator=generator, dtype=torch.float32)
        values *= torch.logspace(-2, 5, len(values), dtype=torch.float32)[:, None]
        was_training = module.training
        results = [module.train(mode) and function(values.clone()) for mode in (True, False)]
        module.train(was_training)
        # The absolute error of a sigmoid is multiplied by both inputs.
        tolerance = 1e-6 * values.abs().amax(1, keepdim=True).square()
        for candidate in _list_candidates(module):
            fused = apply_activation(candidate, module.has_gate, values)
            if all(
                ((result - fused).abs() <= tolerance + 1e-5 * fused.abs()).all()
                for result in results
            ):
                return candidate
    return function
