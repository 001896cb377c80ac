"""Carries each token once to every rank that computes any of its routes, and the results back."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist
from torch import Tensor

from trimtab import _core
from trimtab.torch import arrays
from trimtab.torch.group import Group
from trimtab.torch.lease import Lease

# Rows start on multiples of this, so that no memory sector holds parts of two.
_ROW_ALIGNMENT = 32


class TokenDispatcher(ABC):
    """One step's token traffic. The receiving rank applies the router weights.

    Attributes:
        first_id: Among the ids that `dispatch` returns, that of this rank's first slot.
        max_route_count: A bound on the routes that this rank receives, or 0 if there is none.
    """

    first_id = 0
    max_route_count = 0

    @abstractmethod
    def dispatch(self, x: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the received tokens [N, H], and their ids and float32 weights [N, top_k]."""

    @abstractmethod
    def combine(self, outputs: Tensor) -> Tensor:
        """Return each of this rank's own tokens' sum over the ranks' `outputs` [N, H]."""

    @abstractmethod
    def dispatch_gradient(self, grad_y: Tensor) -> Tensor:
        """Return the gradient of `outputs`."""

    def allocate_gradient(self, tokens: Tensor) -> Tensor:
        """Return a buffer whose first H columns are for the gradient of the received `tokens`."""
        return arrays.empty(tokens, *tokens.shape)

    @abstractmethod
    def combine_gradient(self, buffer: Tensor, grad_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `x` and `topk_weights`, from those of what was received."""


class LocalDispatcher(TokenDispatcher):
    """For a group of one rank, where nothing travels."""

    def __init__(self, lease: Lease, capacity: int) -> None:
        self._physical_ids = lease.routes.reroute()
        route_count = self._physical_ids.numel()
        self.max_route_count = min(capacity or route_count, route_count)

    def dispatch(self, x: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x, self._physical_ids, topk_weights

    def combine(self, outputs: Tensor) -> Tensor:
        return outputs

    def dispatch_gradient(self, grad_y: Tensor) -> Tensor:
        return grad_y

    def combine_gradient(self, buffer: Tensor, grad_weights: Tensor) -> tuple[Tensor, Tensor]:
        return buffer, grad_weights


class AllToAllDispatcher(TokenDispatcher):
    """torch.distributed's all-to-all. Ids and weights travel at the end of their token's row.

    With a `capacity`, each pair of ranks exchanges that many rows whatever the load, so that the
    host need not know the plan.
    """

    def __init__(self, group: Group, lease: Lease, capacity: int) -> None:
        routes = lease.routes
        self._group, self._phase, self._alarm = group, lease.phase, lease.mover.alarm
        self.first_id = group.rank * routes.topology.slots
        self.max_route_count = group.size * capacity
        self._own_top_k = self._top_k = routes.ids.shape[-1]
        if capacity:
            routes.sort_by_rank(capacity)
            self._send_counts = self._receive_counts = [capacity] * group.size
        else:
            counts = routes.token_messages[:, _core.REPORT_HEADER_WORDS :]
            self._send_counts = counts[group.rank, : group.size].tolist()
            self._receive_counts = counts[:, group.rank].tolist()
            self._top_k = int(routes.token_messages[:, 0].max())
        self._physical_ids, self._rows = routes.physical_ids, routes.send_rows

    def dispatch(self, x: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        top_k, own_top_k, self._hidden_size = self._top_k, self._own_top_k, x.shape[1]
        sent = self._allocate(x, sum(self._send_counts), 2 * top_k)
        arrays.scatter(x, self._rows, sent[:, : self._hidden_size])
        trailer = self._get_trailer(sent, 2 * top_k)
        if self.max_route_count or own_top_k < top_k:
            trailer.view(torch.int32).fill_(-1)
        arrays.scatter(
            self._physical_ids.int().view(torch.float32), self._rows, trailer[:, :own_top_k]
        )
        arrays.scatter(topk_weights, self._rows, trailer[:, top_k : top_k + own_top_k])
        received = self._send(sent)
        trailer = self._get_trailer(received, 2 * top_k)
        ids, weights = trailer[:, :top_k].view(torch.int32), trailer[:, top_k:]
        return received[:, : self._hidden_size], ids.contiguous(), weights.contiguous()

    def combine(self, outputs: Tensor) -> Tensor:
        return arrays.combine(self._send_back(outputs), self._rows, alarm=self._alarm)

    def dispatch_gradient(self, grad_y: Tensor) -> Tensor:
        sent = arrays.empty(grad_y, sum(self._send_counts), self._hidden_size)
        return self._send(arrays.scatter(grad_y, self._rows, sent))

    def allocate_gradient(self, tokens: Tensor) -> Tensor:
        return self._allocate(tokens, len(tokens), self._top_k)

    def combine_gradient(self, buffer: Tensor, grad_weights: Tensor) -> tuple[Tensor, Tensor]:
        self._get_trailer(buffer, self._top_k).copy_(grad_weights)
        returned = self._send_back(buffer)
        # One rank computes a route, and the others return zero for it.
        trailer = self._get_trailer(returned, self._top_k)[:, : self._own_top_k]
        return (
            arrays.combine(returned[:, : self._hidden_size], self._rows, alarm=self._alarm),
            arrays.combine(trailer, self._rows, alarm=self._alarm),
        )

    def _allocate(self, like: Tensor, row_count: int, trailer_size: int) -> Tensor:
        """Return rows with room for a token and `trailer_size` float32 values."""
        row_bytes = self._hidden_size * like.itemsize + 4 * trailer_size
        row_bytes += -row_bytes % _ROW_ALIGNMENT
        return arrays.empty(like, row_count, row_bytes // like.itemsize)

    @staticmethod
    def _get_trailer(rows: Tensor, size: int) -> Tensor:
        values = rows.view(torch.float32)
        return values[:, values.shape[1] - size :]

    def _send(self, rows: Tensor) -> Tensor:
        return self._run_all_to_all("dispatch", rows, self._send_counts, self._receive_counts)

    def _send_back(self, rows: Tensor) -> Tensor:
        return self._run_all_to_all("combine", rows, self._receive_counts, self._send_counts)

    def _run_all_to_all(
        self, phase: str, rows: Tensor, send_counts: list[int], receive_counts: list[int]
    ) -> Tensor:
        received = arrays.empty(rows, sum(receive_counts), rows.shape[1])
        with self._phase(phase):
            dist.all_to_all_single(received, rows, receive_counts, send_counts, self._group.handle)
        return received
