"""The autograd node of `Experts`: dispatch, local experts, replicas, combine."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trimtab.torch import arrays
from trimtab.torch.activation import RouterWeights
from trimtab.torch.dispatch import TokenDispatcher
from trimtab.torch.lease import Lease
from trimtab.torch.mlp import Mlp, MlpBackward, MlpPass
from trimtab.torch.permutation import LOCAL, REPLICAS, Permutation


class LayerPass(torch.autograd.Function):
    """One node, so that every rank has the same graph and issues its traffic in the same order.

    It saves the received tokens with their router weights, and the pre-activation.
    """

    @staticmethod
    def forward(
        ctx: Any,
        mlp: Mlp,
        lease: Lease,
        dispatcher: TokenDispatcher,
        is_training: bool,
        x: Tensor,
        topk_weights: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        tokens, ids, router_weights = dispatcher.dispatch(x, topk_weights)
        lease.prefetch()
        pre_activations: list[Tensor | None] = [None, None]

        def compute(index: int, tensors: tuple[Tensor, ...]) -> None:
            if (group := permutation.groups[index]) is not None:
                scales = RouterWeights(router_weights, row_routes[index])
                rows[index], saved = MlpPass(mlp, group, tensors, scales).forward(
                    rows[index], scratch=rows[index]
                )
                pre_activations[index] = saved if is_training else None

        with lease.phase("compute", waits_for_peers=False):
            permutation = Permutation(
                lease, ids, dispatcher.first_id, weights, dispatcher.max_route_count
            )
            row_routes = permutation.split(permutation.row_routes)
            rows = permutation.split(permutation.expand(tokens))
        lease.join_transfer_kernel()
        with lease.phase("compute", waits_for_peers=False):
            compute(LOCAL, weights)
        replica_weights = lease.weight_slots()
        with lease.phase("compute", waits_for_peers=False):
            compute(REPLICAS, replica_weights)
            outputs = permutation.reduce(rows, arrays.empty(tokens, *tokens.shape))
        lease.end()
        rows.clear()

        ctx.mlp, ctx.lease, ctx.dispatcher, ctx.permutation = mlp, lease, dispatcher, permutation
        ctx.save_for_backward(tokens, router_weights, *pre_activations, *weights)
        return dispatcher.combine(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        lease, dispatcher, permutation = ctx.lease, ctx.dispatcher, ctx.permutation
        needs_grad = ctx.needs_input_grad[6:]
        # Reading saved tensors runs any recomputation, which takes the slots, so it comes first.
        tokens, router_weights, *saved = ctx.saved_tensors
        pre_activations, weights = saved[:2], saved[2:]
        lease.restore(weights)
        grad_outputs = dispatcher.dispatch_gradient(grad_y.contiguous())
        lease.prefetch(backward=True)
        passes: dict[int, MlpBackward] = {}

        def start(index: int, tensors: Any, buffers: Any) -> None:
            if (group := permutation.groups[index]) is not None:
                scales = RouterWeights(router_weights, row_routes[index], grad_weights)
                passes[index] = MlpBackward(ctx.mlp, group, tensors, scales, needs_grad, buffers)
                passes[index].propagate_output_grad(rows[index], pre_activations[index])

        with lease.phase("compute", waits_for_peers=False):
            grad_weights = router_weights.new_zeros(router_weights.numel() + 1)
            row_routes = permutation.split(permutation.row_routes)
            all_rows = permutation.expand(grad_outputs)
            rows = permutation.split(all_rows)
            del grad_outputs
        lease.join_transfer_kernel()
        with lease.phase("compute", waits_for_peers=False):
            start(LOCAL, weights, None)
        gradient_slots, replica_weights = lease.gradient_slots(), lease.weight_slots()
        with lease.phase("compute", waits_for_peers=False):
            start(REPLICAS, replica_weights, gradient_slots)
            if needs_grad[0]:
                permutation.expand(tokens, out=all_rows)
            for index, backward in passes.items():
                backward.compute_first_matrix_grad(rows[index])
            del all_rows
            for index, backward in passes.items():
                rows[index] = backward.compute_input_grad(scratch=rows[index])
            buffer = dispatcher.allocate_gradient(tokens)
            permutation.reduce(rows, buffer[:, : tokens.shape[1]])
        lease.end()
        rows.clear()

        if LOCAL in passes:
            gradients = passes[LOCAL].gradients
        else:
            gradients = [
                arrays.empty(weight, *weight.shape).zero_() if is_needed else None
                for weight, is_needed in zip(weights, needs_grad, strict=True)
            ]
        if any(needs_grad):
            lease.start_return(gradients)
        input_gradients = dispatcher.combine_gradient(
            buffer, grad_weights[:-1].view_as(router_weights)
        )
        return None, None, None, None, *input_gradients, *gradients
