"""The tensors that make up one expert, and their slots in a window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trimtab import _core
from trimtab.torch.arrays import SCALARS


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_gradient: bool

    def __repr__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def slots_in(self, window: Tensor, offset: int, slots: int) -> Tensor:
        return (
            window[offset : offset + slots * self.bytes].view(self.dtype).view(slots, *self.shape)
        )


def parts_of(weights: Sequence[Tensor], trainable: bool) -> tuple[Part, ...]:
    if isinstance(weights, Tensor) or not all(isinstance(weight, Tensor) for weight in weights):
        raise TypeError(f"weights is a {type(weights).__name__}, expected a sequence of tensors")
    if len(devices := {weight.device for weight in weights}) != 1:
        raise ValueError(f"weights are on {sorted(map(str, devices))}, expected one device")
    if any(weight.dim() == 0 for weight in weights):
        raise ValueError("a weight has shape [], expected [experts, ...]")
    return tuple(
        Part(tuple(w.shape[1:]), w.dtype, trainable and w.dtype in SCALARS) for w in weights
    )


@dataclass(frozen=True)
class Setup:
    """All that decides whether two layers can share their slots."""

    mover: str
    topology: _core.Topology
    parts: tuple[Part, ...]
    device: torch.device
    sms: int
    whole: bool = False  # whether it fills home slots too, as any layout needs
    bank: int = 0  # layers that prefetch take turns

    @property
    def first_slot(self) -> int:
        return 0 if self.whole else self.topology.home_slots

    @property
    def host_driven(self) -> "Setup":
        """The same slots with a mover that takes plans from the host."""
        return replace(self, mover="copy_engine") if self.mover == "tile_stream" else self

    def layout(self, channels: int = 1) -> _core.WindowLayout:
        parts = [
            _core.Part(p.bytes, SCALARS[p.dtype] if p.has_gradient else None) for p in self.parts
        ]
        shape = self.topology
        filled = _core.Topology(
            shape.ranks, shape.experts, shape.slots - self.first_slot, shape.domain_size
        )
        return _core.WindowLayout(filled, parts, channels)

    def domain_of(self, rank: int) -> slice:
        first = rank - rank % self.topology.domain_size
        return slice(first, first + self.topology.domain_size)
