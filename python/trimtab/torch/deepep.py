"""Tokens by DeepEP: its `ElasticBuffer`, or the high-throughput calls of its older `Buffer`."""

from importlib import import_module
from typing import Any

from torch import Tensor

from trimtab.torch.dispatch import TokenDispatcher
from trimtab.torch.lease import Lease


def merge_repeats(ids: Tensor, gates: Tensor | None = None) -> Tensor:
    """DeepEP takes an expert once a token. Gives the ids without repeats, or their summed gates."""
    same = ids[:, :, None] == ids[:, None, :]
    if gates is None:
        return ids.masked_fill(same.tril(-1).any(2), -1)
    return gates[:, None, :].where(same, 0).sum(2)


class DeepEpDispatcher(TokenDispatcher):
    def __init__(self, buffer: Any, lease: Lease) -> None:
        self._buffer, self._routes, self._phase = buffer, lease.routes, lease.phase
        self._is_elastic = not hasattr(buffer, "get_dispatch_layout")
        self._physical = lease.routes.reroute().to(import_module("deep_ep").topk_idx_t)

    def dispatch(self, x: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slots = self._routes.topology.physical_slots
        with self._phase("dispatch"):
            layout = {"num_experts": slots}
            if not self._is_elastic:
                names = (
                    "num_tokens_per_rank",
                    "num_tokens_per_rdma_rank",
                    "num_tokens_per_expert",
                    "is_token_in_rank",
                )
                layout = dict(
                    zip(
                        names, self._buffer.get_dispatch_layout(self._physical, slots), strict=False
                    )
                )
            tokens, slots, weights, *_, self._handle, _ = self._buffer.dispatch(
                x, topk_idx=self._physical, topk_weights=topk_weights, **layout
            )
        return tokens, slots, weights

    def combine(self, outputs: Tensor) -> Tensor:
        return self._reduce(outputs, None)[0]

    def dispatch_gradient(self, grad_y: Tensor) -> Tensor:
        same_sms = {"num_sms": self._handle.num_sms} if self._is_elastic else {}
        with self._phase("dispatch"):
            tokens: Tensor = self._buffer.dispatch(grad_y, handle=self._handle, **same_sms)[0]
        return tokens

    def combine_gradient(self, buffer: Tensor, grad_weights: Tensor) -> tuple[Tensor, Tensor]:
        return self._reduce(buffer, grad_weights)

    def _reduce(self, tokens: Tensor, grad_weights: Tensor | None) -> tuple[Tensor, Tensor]:
        with self._phase("combine"):
            summed, summed_weights, _ = self._buffer.combine(
                tokens, self._handle, topk_weights=grad_weights
            )
        return summed, summed_weights
