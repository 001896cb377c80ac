"""The autograd nodes that tie a lease into backward. In forward order: Gate, Lend, Restore."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trimtab.torch.lease import Lease

Gradients = tuple[Tensor | None, ...]


def _pass_through(
    ctx: Any, tensors: tuple[Tensor, ...], wanted: tuple[bool, ...]
) -> tuple[Tensor, ...]:
    aliases = tuple(tensor.detach() for tensor in tensors)
    ctx.mark_non_differentiable(
        *(t for t, needed in zip(aliases, wanted, strict=True) if not needed)
    )
    ctx.set_materialize_grads(False)
    return aliases


class Gate(torch.autograd.Function):
    """Where home weights enter. Made early, it runs late: the return overlaps what lies between."""

    @staticmethod
    def forward(ctx: Any, lease: Lease, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.lease = lease
        return _pass_through(ctx, weights, ctx.needs_input_grad[1:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        ctx.lease.finish_return()
        return None, *gradients


class Lend(torch.autograd.Function):
    """Gives the home weights, then the slots; starts the return of the slots' gradients."""

    @staticmethod
    def forward(
        ctx: Any, lease: Lease, slots: tuple[Tensor, ...], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.lease, ctx.shapes = lease, [weight.shape for weight in weights]
        # `.data` has its own version counter; all slots of a window would share one otherwise.
        return _pass_through(
            ctx, (*weights, *(slot.data for slot in slots)), 2 * ctx.needs_input_grad[2:]
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        totals: list[Tensor | None] = []
        may_reduce = ctx.lease.may_reduce_gradients
        for part, slots in enumerate(ctx.lease.gradient_slots()):
            home, borrowed = gradients[part :: len(ctx.shapes)]
            if not ctx.needs_input_grad[2 + part]:
                totals.append(None)
                continue
            if ctx.lease.has_copies:
                slots.data.copy_(slots.new_zeros(()) if borrowed is None else borrowed)
            if home is not None and not may_reduce:
                totals.append(home.contiguous())
                continue
            # The sum is made in place, and `home` may be a tensor that others still read.
            totals.append(
                slots.new_empty(ctx.shapes[part]).copy_(
                    slots.new_zeros(()) if home is None else home
                )
            )
        ctx.lease.end()
        ctx.lease.start_return(totals)
        return None, None, *totals


class Restore(torch.autograd.Function):
    """Brings the copies back before the backward of whatever made `output`.

    It takes the weights so that `Lend` runs on every rank, even one that used none of them.
    """

    @staticmethod
    def forward(ctx: Any, lease: Lease, wait: bool, output: Tensor, *weights: Tensor) -> Tensor:
        ctx.lease, ctx.wait = lease, wait
        ctx.save_for_backward(*weights)
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        # Reading saved tensors runs any recomputation, which takes the slots, so it comes first.
        weights = ctx.saved_tensors
        ctx.lease.restore(weights)
        if ctx.wait:
            ctx.lease.prefetch(backward=True)
            ctx.lease.weight_slots()
        return None, None, gradient, *[None] * len(weights)
