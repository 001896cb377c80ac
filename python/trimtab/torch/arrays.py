"""Tensors as the C++ library takes them, and its row operations on tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from trimtab import _core
from trimtab.torch import devices

SCALARS = {torch.float32: _core.Scalar.float32, torch.bfloat16: _core.Scalar.bfloat16}
_HUGE_PAGES_FROM_BYTES = 4 << 20


def view(tensor: Tensor | None) -> Any:
    """A capsule skips what `Tensor.__dlpack__` adds: checks in Python and a stream wait."""
    return None if tensor is None else to_dlpack(tensor)


def empty(like: Tensor, *shape: int) -> Tensor:
    """Uninitialised. On a CPU, faulting in small pages costs more than filling them does."""
    tensor = like.new_empty(shape)
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGES_FROM_BYTES:
        _core.prefer_huge_pages(view(tensor))
    return tensor


def as_bytes(experts: Tensor) -> Tensor:
    """A contiguous [experts, ...] tensor of any dtype as uint8 [experts, bytes]."""
    return experts.detach().unsqueeze(-1).flatten(1).view(torch.uint8)


def get_stream(tensor: Tensor) -> int | None:
    return devices.stream(tensor.device) if devices.is_gpu(tensor.device) else None


def ids_from_map(routing_map: Tensor, top_k: int) -> Tensor:
    """int32 [tokens, top_k]: the experts in each row of a bool [tokens, experts], then -1."""
    out = routing_map.new_empty(len(routing_map), top_k, dtype=torch.int32)
    _core.ids_from_map(view(routing_map.contiguous()), view(out), get_stream(out))
    return out


def scatter(tokens: Tensor, rows: Tensor, out: Tensor, weights: Tensor | None = None) -> Tensor:
    """out[rows[t, k]] = weights[t, k] * tokens[t]; a row of -1 is skipped."""
    _core.scatter_rows(view(tokens), view(rows), view(weights), view(out), get_stream(out))
    return out


def combine(
    routed: Tensor,
    rows: Tensor,
    weights: Tensor | None = None,
    *,
    out: Tensor | None = None,
    tail: Tensor | None = None,
    alarm: _core.Alarm | None = None,
) -> Tensor:
    """Return [tokens, width]: the sum, in order of k, of weights[t, k] * routed[rows[t, k]].

    `tail` continues the rows of `routed`. If a GPU has raised `alarm`, the result is NaN.
    """
    if out is None:
        out = empty(routed, len(rows), routed.shape[1])
    _core.combine_rows(
        view(routed), view(rows), view(weights), view(out), get_stream(out), view(tail), alarm
    )
    return out


def add(routed: Tensor, rows: Tensor, out: Tensor, weights: Tensor | None = None) -> None:
    """out[t] += weights[t, k] * routed[rows[t, k]], in order of k and rounded once."""
    _core.add_rows(view(routed), view(rows), view(weights), view(out), get_stream(out))


def dots(tokens: Tensor, rows: Tensor, routed: Tensor) -> Tensor:
    """float32 [tokens, top_k]: tokens[t] . routed[rows[t, k]]."""
    out = torch.empty_like(rows, dtype=torch.float32)
    _core.dot_rows(view(tokens), view(rows), view(routed), view(out), get_stream(out))
    return out


def dot_each_row(left: Tensor, right: Tensor) -> Tensor:
    """Return float32 [rows, 1]: left[i] . right[i]."""
    rows = torch.arange(len(left), dtype=torch.int32, device=left.device)
    return dots(left, rows[:, None], right.contiguous())


def copy_nonempty_groups(
    source: Tensor, ends: Tensor, out: Tensor, alarm: _core.Alarm | None
) -> Tensor:
    """On a GPU, set out[g] to source[g] if group g has rows according to `ends`, else to zero."""
    _core.copy_nonempty_groups(
        view(source), view(ends), view(out), devices.stream(out.device), alarm
    )
    return out
