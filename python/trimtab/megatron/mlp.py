"""Megatron's expert MLP, on weights that are tensors of several slots."""

from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor
from torch.nn.functional import grouped_mm, linear
from torch.utils.checkpoint import checkpoint

from trimtab.torch.grouped_gemm import supports_grouped_gemm
from trimtab.torch.step import Weights


def _times(rows: Tensor, counts: list[int], weight: Tensor) -> Tensor:
    if not len(rows) or not supports_grouped_gemm([weight]):
        return torch.cat(list(map(linear, rows.split(counts), weight.unbind())))
    sizes, matrices = torch.tensor(counts).to(rows.device, non_blocking=True), weight.mT
    if matrices.requires_grad and 0 in counts:
        # On Blackwell an empty group's gradient is left unwritten.
        matrices.register_hook(lambda gradient: gradient.where(sizes[:, None, None] > 0, 0))
    return grouped_mm(rows, matrices, offs=sizes.cumsum(0, dtype=torch.int32))


def scaled(rows: Tensor, probs: Tensor) -> Tensor:
    return (rows * probs[:, None]).to(rows.dtype)


def _by_row(bias: Tensor, counts: list[int]) -> Tensor:
    """Not `repeat_interleave`, whose backward would sum in bfloat16."""
    return torch.cat([row.expand(n, -1) for row, n in zip(bias.unbind(), counts, strict=True)])


class _NoLinear(torch.nn.Module):
    def forward(self, rows: Tensor) -> tuple[Tensor, None]:
        return rows, None


class SlotMLP:
    def __init__(self, config: Any) -> None:
        self._config = config
        self._recomputes = (
            config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules
        )
        # Without its linear layers, Megatron's MLP is the activation, with every clamp and fusion.
        self._bare = MLP.__new__(MLP)
        torch.nn.Module.__init__(self._bare)
        self._bare.config, self._bare.activation_func = config, config.activation_func
        self._bare.linear_fc1 = self._bare.linear_fc2 = _NoLinear()

    def __call__(self, rows: Tensor, counts: list[int], weights: Weights, probs: Tensor) -> Tensor:
        """`rows` are grouped by slot. With none, the result still depends on every argument."""
        if self._config.moe_apply_probs_on_input:
            rows, probs = scaled(rows, probs), torch.ones_like(probs)
        fc1, fc2, *biases = weights
        hidden = _times(rows, counts, fc1)
        if biases:
            hidden = hidden + _by_row(biases[0], counts)

        def finish(hidden: Tensor, probs: Tensor, fc2: Tensor) -> Tensor:
            return _times(self._bare.forward(hidden, probs)[0], counts, fc2)

        output: Tensor = (
            checkpoint(finish, hidden, probs, fc2, use_reentrant=False, preserve_rng_state=False)
            if self._recomputes and torch.is_grad_enabled()
            else finish(hidden, probs, fc2)
        )
        return output + scaled(_by_row(biases[1], counts), probs) if biases else output
