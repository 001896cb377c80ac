"""The GEMMs of a group of slots, such as a rank's local experts or its replicas."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from trimtab import _core
from trimtab.torch import arrays, devices

_MAX_GROUPED_SLOTS = 1023
#: In a list of row counts, a slot that holds no expert and so needs no gradient.
UNUSED_SLOT = -1


class GemmGroup(ABC):
    """Rows that are sorted by slot. Rows past the last slot's may hold anything.

    Args:
        ends: int32 [slots] on the rows' device: where each slot's rows end.
        row_count: The number of rows, or an upper bound on it.
    """

    #: Is set in the forward pass of a user's own activation, for its backward pass.
    random_state: devices.RandomState

    def __init__(self, ends: Tensor, row_count: int) -> None:
        self.ends, self.row_count = ends, row_count

    @abstractmethod
    def multiply(self, rows: Tensor, matrices: Tensor, scratch: Tensor | None = None) -> Tensor:
        """Return each row times its slot's matrix. The result may be `scratch`, overwritten."""

    @abstractmethod
    def compute_weight_grad(self, left: Tensor, right: Tensor, out: Tensor | None) -> Tensor:
        """Return `left.T @ right` over each slot's rows, which is zero for a slot with no rows."""

    def compute_bias_grad(self, rows: Tensor, scales: Tensor | None, out: Tensor | None) -> Tensor:
        """Return the sum of each slot's rows, each scaled by its element of `scales` [rows, 1]."""
        # A product has a fixed order, unlike index_add. Eight columns satisfy the alignment.
        left = rows.new_ones(len(rows), 8)
        sums = self.compute_weight_grad(left if scales is None else left.mul_(scales), rows, None)
        return sums[:, 0].contiguous() if out is None else out.copy_(sums[:, 0])

    def find_row_slots(self) -> Tensor:
        """Return int32 [rows]: each row's slot. Unused rows get the last slot."""
        rows = torch.arange(self.row_count, dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends[:-1], rows, right=True, out_int32=True)


class PerSlotGemm(GemmGroup):
    """One GEMM call for each slot, from row counts on the host."""

    def __init__(self, ends: Tensor, row_counts: Sequence[int]) -> None:
        self._is_used = [count != UNUSED_SLOT for count in row_counts]
        self._row_counts = [max(count, 0) for count in row_counts]
        super().__init__(ends, sum(self._row_counts))

    @property
    def has_empty_slots(self) -> bool:
        return 0 in self._row_counts

    def multiply(self, rows: Tensor, matrices: Tensor, scratch: Tensor | None = None) -> Tensor:
        out = arrays.empty(rows, len(rows), matrices.shape[2]) if scratch is None else scratch
        counts = self._row_counts
        parts = zip(counts, rows.split(counts), matrices.unbind(), out.split(counts), strict=True)
        for count, part, matrix, result in parts:
            if count:
                torch.mm(part, matrix, out=result)
        return out

    def compute_weight_grad(self, left: Tensor, right: Tensor, out: Tensor | None) -> Tensor:
        counts = self._row_counts
        if out is None:
            out = arrays.empty(left, len(counts), left.shape[1], right.shape[1])
        parts = self._is_used, left.T.split(counts, 1), right.split(counts), out.unbind()
        for is_used, left_part, right_part, result in zip(*parts, strict=True):
            if is_used:
                torch.mm(left_part, right_part, out=result)
        return out


class GroupedGemm(GemmGroup):
    """One grouped GEMM for all slots. `per_slot` is None if only the GPU knows the row counts."""

    def __init__(
        self,
        ends: Tensor,
        row_count: int,
        per_slot: PerSlotGemm | None,
        alarm: _core.Alarm | None,
    ) -> None:
        super().__init__(ends, row_count)
        self._per_slot, self._alarm = per_slot, alarm

    def multiply(self, rows: Tensor, matrices: Tensor, scratch: Tensor | None = None) -> Tensor:
        return grouped_mm(rows, matrices, offs=self.ends)

    def compute_weight_grad(self, left: Tensor, right: Tensor, out: Tensor | None) -> Tensor:
        # grouped_mm cannot write to `out`, so its result would need a copy.
        if out is not None and self._per_slot is not None:
            return self._per_slot.compute_weight_grad(left, right, out)
        products = grouped_mm(left.T, right, offs=self.ends)
        if self._per_slot is not None and not self._per_slot.has_empty_slots:
            return products
        # On Blackwell an empty group's product is left unwritten (pytorch/pytorch#172439).
        out = products if out is None else out
        return arrays.copy_nonempty_groups(products, self.ends, out, self._alarm)


def supports_grouped_gemm(weights: Sequence[Tensor]) -> bool:
    """Return whether PyTorch has a grouped kernel for these tensors, each [slots, ...]."""
    return (
        devices.has_grouped_gemm(weights[0].device, weights[0].dtype)
        and len(weights[0]) <= _MAX_GROUPED_SLOTS
        and all(size * w.itemsize % 16 == 0 for w in weights for size in w.shape[1:])
        and all(w.data_ptr() % 16 == 0 for w in weights)
    )


def make_gemm_group(
    ends: Tensor, row_counts: Sequence[int], weights: Sequence[Tensor], alarm: _core.Alarm | None
) -> GemmGroup:
    """Choose the GEMMs for slots whose row counts are on the host."""
    per_slot = PerSlotGemm(ends, row_counts)
    # grouped_mm rejects an operand with no rows.
    if per_slot.row_count and supports_grouped_gemm(weights):
        return GroupedGemm(ends, per_slot.row_count, per_slot, alarm)
    return per_slot
