"""One micro-batch on its way through a `Balancer`."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trimtab import _core
from trimtab.torch.group import REFUSALS
from trimtab.torch.lease import Lease
from trimtab.torch.nodes import Gate, Lend, Restore

Weights = tuple[Tensor, ...]


class Step:
    """One micro-batch of one layer. Every rank calls `move`, then `compute`.

    Any number of steps may await their backward passes, which all ranks run in the same order.
    """

    def __init__(
        self,
        lease: Lease,
        check_weights: Callable[[Sequence[Tensor]], None],
        link: Callable[["Step"], None],
    ) -> None:
        self._lease, self._check_weights, self._link = lease, check_weights, link
        self._weights: Weights = ()
        self._given: tuple[Weights, bool] = (), False

    @property
    def plan(self) -> _core.Plan:
        """With the tile_stream mover this waits for the GPU; nothing else here does."""
        return self._lease.plan

    @property
    def slot_tokens(self) -> Tensor:
        """int32 [ranks, slots], on the weights' device: the routes that each slot computes."""
        return self._lease.routes.slot_tokens().clone()

    @property
    def split(self) -> Tensor:
        """int32 [ranks, slots], on the weights' device: the routes that this rank sends to each."""
        return self._lease.routes.split().clone()

    def reroute(self) -> Tensor:
        """The physical id of each route, shaped as `topk_ids`: rank * slots + slot, or -1."""
        return self._lease.routes.reroute()

    def reroute_dense(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Megatron's `routing_map` and `probs` over slots, [tokens, ranks * slots], from its
        `probs` [tokens, experts]. Differentiable."""
        ids, topology = self._lease.routes.ids.flatten(0, -2), self._lease.routes.topology
        if probs.shape != (len(ids), topology.experts):
            raise ValueError(
                f"probs has shape {list(probs.shape)}, expected {[len(ids), topology.experts]}"
            )
        physical = self.reroute().flatten(0, -2).long()
        routed, slots = physical >= 0, physical.clamp(min=0)
        gates = probs.gather(1, ids.long().clamp(0, topology.experts - 1)).where(routed, 0)
        routing_map = routed.new_zeros(len(ids), topology.physical_slots).scatter_add_(
            1, slots, routed
        )
        return routing_map, probs.new_zeros(routing_map.shape).scatter_add_(1, slots, gates)

    def move(self, *weights: Tensor) -> None:
        """Starts copying from this rank's own weights, each [home experts, ...].

        Call it before the dispatch: the copies then overlap that, and so does gradient return.
        """
        try:
            self._check_weights(weights)
        except REFUSALS:
            self._lease.mover.abort()
            raise
        if not self._has(weights):
            self._lease.end()
        self._lease.restore(weights)
        self._enter(weights)
        self._link(self)

    def _has(self, weights: Weights) -> bool:
        given = self._given[0]
        return len(given) == len(weights) and all(map(operator.is_, given, weights))

    def _enter(self, weights: Weights) -> None:
        """The earlier that weights enter the graph, the later their gradients are waited for."""
        if not self._has(weights) or self._given[1] != torch.is_grad_enabled():
            self._weights = Gate.apply(self._lease, *weights)
            self._given = weights, torch.is_grad_enabled()

    def compute(self, experts: Callable[[Weights, Callable[[], Weights]], Tensor]) -> Tensor:
        """Returns `experts(home, borrow)`, and arranges for its backward.

        `home` is the weights given to `move`. `borrow()` waits for the copies and gives them, each
        [spare slots, ...], so call it after the home experts' work. A slot with no routes holds
        leftovers. Both are differentiable, and valid only during the call. Under a policy that
        moves any expert anywhere, `home` is this rank's home slots, whatever they hold.
        """
        if not self._weights:
            raise RuntimeError("call move before compute")
        lease, parts = self._lease, len(self._weights)
        lease.restore(self._weights)
        lease.prefetch()
        weights = Lend.apply(lease, lease.mover.weight_slots, *self._weights)
        spare = lease.routes.topology.home_slots - lease.mover.first_slot

        def borrow() -> Weights:
            lease.weight_slots()
            return tuple(slots[spare:] if spare else slots for slots in weights[parts:])

        if spare:
            lease.weight_slots()
        lease.join_transfer_kernel()
        output = experts(
            tuple(slots[:spare] for slots in weights[parts:]) if spare else weights[:parts], borrow
        )
        # This rank's own sends must end too, before its caller can change the weights.
        borrow()
        lease.end()
        restored: Tensor = Restore.apply(
            lease, True, lease.vouched(output.contiguous()), *weights[:parts]
        )
        return restored

    def prefetch(self, combined: Tensor) -> Tensor:
        """Optional, on the combine's result: restoring the copies then overlaps its backward."""
        marked: Tensor = Restore.apply(
            self._lease, False, combined, *(w.detach() for w in self._weights)
        )
        return marked
