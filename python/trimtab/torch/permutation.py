"""Expands a rank's received tokens into one row per route, sorted by slot, and reduces them."""

from collections.abc import Sequence

from torch import Tensor

from trimtab import _core
from trimtab.torch import arrays
from trimtab.torch.grouped_gemm import (
    UNUSED_SLOT,
    GemmGroup,
    GroupedGemm,
    make_gemm_group,
    supports_grouped_gemm,
)
from trimtab.torch.lease import Lease

LOCAL, REPLICAS = 0, 1


class Permutation:
    """The rows of the local experts come first, and those of the replica buffer follow.

    Args:
        ids: Integers [tokens, top_k]. Those from `first_id` on name this rank's slots.
        weights: The local experts' tensors.
        max_row_count: A bound on the rows of either group, for a plan that is only on the GPU.

    Attributes:
        groups: The GEMMs of the local experts and of the replica buffer; None for one not in use.
        rows: int32 [tokens, top_k]: each route's row, or -1.
        row_routes: int32 [rows]: its inverse, with -1 for an unused row.
    """

    def __init__(
        self,
        lease: Lease,
        ids: Tensor,
        first_id: int,
        weights: Sequence[Tensor],
        max_row_count: int,
    ) -> None:
        routes, mover = lease.routes, lease.mover
        first_replica, slot_count = mover.first_slot, routes.topology.slots
        local_count = len(weights[0]) if first_replica else 0
        self._alarm = mover.alarm
        self.groups: list[GemmGroup | None] = [None, None]

        def sort(capacity: int, row_count: int) -> tuple[Tensor, Tensor]:
            groups = _core.SlotGroups(first_id, slot_count, first_replica, capacity)
            self.rows, ends, self.row_routes = routes.sort_by_slot(ids, groups, row_count)
            return ends[:local_count], ends[first_replica:]

        if (
            not routes.plan_is_on_host
            and max_row_count
            and supports_grouped_gemm(weights)
            and supports_grouped_gemm(mover.weight_slots)
        ):
            self._local_row_count = max_row_count
            local_ends, replica_ends = sort(max_row_count, max_row_count * (1 + lease.has_copies))
            if local_count:
                self.groups[LOCAL] = GroupedGemm(local_ends, max_row_count, None, self._alarm)
            if lease.has_copies:
                self.groups[REPLICAS] = GroupedGemm(replica_ends, max_row_count, None, self._alarm)
            return

        plan = lease.plan
        counts = plan.slot_tokens[routes.rank].tolist()
        self._local_row_count = sum(counts[:first_replica])
        local_ends, replica_ends = sort(0, sum(counts))
        if local_count:
            self.groups[LOCAL] = make_gemm_group(
                local_ends, counts[:local_count], weights, self._alarm
            )
        # A replica with no tokens still needs its zero gradient.
        experts = plan.slot_expert[routes.rank, first_replica:].tolist()
        if max(experts, default=-1) >= 0:
            replica_counts = [
                count if expert >= 0 else UNUSED_SLOT
                for count, expert in zip(counts[first_replica:], experts, strict=True)
            ]
            self.groups[REPLICAS] = make_gemm_group(
                replica_ends, replica_counts, mover.weight_slots, self._alarm
            )

    def split(self, rows: Tensor) -> list[Tensor]:
        """Return the local experts' part of `rows`, and the replicas' part."""
        return [rows[: self._local_row_count], rows[self._local_row_count :]]

    def expand(self, tokens: Tensor, out: Tensor | None = None) -> Tensor:
        """Return [rows, width], with each token copied to the rows of its routes."""
        if out is None:
            out = arrays.empty(tokens, len(self.row_routes), tokens.shape[1])
        return arrays.scatter(tokens, self.rows, out)

    def reduce(self, parts: Sequence[Tensor], out: Tensor) -> Tensor:
        """Write to `out` each token's sum over its rows in the two `parts`, in top-k order."""
        return arrays.combine(
            parts[LOCAL], self.rows, out=out, tail=parts[REPLICAS], alarm=self._alarm
        )
