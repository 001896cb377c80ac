"""`Experts` in two phases, as separate autograd nodes: dispatch, experts and combine.

Rows move between ranks without their router weights. So the weights are applied to the experts'
outputs, and both the rows and the outputs are saved.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trimtab import _core
from trimtab.torch import arrays
from trimtab.torch.balancer import Balancer
from trimtab.torch.dispatch import TokenDispatcher
from trimtab.torch.grouped_gemm import make_gemm_group
from trimtab.torch.lease import Lease
from trimtab.torch.mlp import Mlp, MlpBackward, MlpPass
from trimtab.torch.phases import Phases
from trimtab.torch.step import Weights


class _Dispatch(torch.autograd.Function):
    """Returns the rows grouped by expert, the received router weights, and each route's row.

    It takes the weights so that all ranks run its backward, whatever their own inputs need.
    """

    @staticmethod
    def forward(
        ctx: Any,
        lease: Lease,
        dispatcher: TokenDispatcher,
        x: Tensor,
        topk_weights: Tensor,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, ids, router_weights = dispatcher.dispatch(x, topk_weights)
        routes = lease.routes
        slot_count = routes.topology.slots
        row_count = int(lease.plan.slot_tokens[routes.rank].sum())
        groups = _core.SlotGroups(dispatcher.first_id, slot_count, slot_count, 0)
        route_rows = routes.sort_by_slot(ids, groups, row_count)[0]
        ctx.dispatcher, ctx.route_rows = dispatcher, route_rows.detach()
        rows = arrays.scatter(tokens, route_rows, arrays.empty(x, row_count, x.shape[1]))
        return rows, router_weights.clone(), route_rows

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_rows: Tensor, grad_weights: Tensor, _: Tensor
    ) -> tuple[Tensor | None, ...]:
        width = grad_rows.shape[1]
        like = grad_rows.new_empty(()).expand(len(ctx.route_rows), width)
        buffer = ctx.dispatcher.allocate_gradient(like)
        arrays.combine(grad_rows.contiguous(), ctx.route_rows, out=buffer[:, :width])
        gradients = ctx.dispatcher.combine_gradient(buffer, grad_weights)
        return None, None, *gradients, *[None] * (len(ctx.needs_input_grad) - 4)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        dispatcher: TokenDispatcher,
        rows: Tensor,
        router_weights: Tensor,
        route_rows: Tensor,
    ) -> Tensor:
        rows, ctx.dispatcher = rows.contiguous(), dispatcher
        ctx.save_for_backward(rows, router_weights, route_rows)
        return dispatcher.combine(arrays.combine(rows, route_rows, router_weights))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        rows, router_weights, route_rows = ctx.saved_tensors
        grad_outputs = ctx.dispatcher.dispatch_gradient(grad_y.contiguous())
        grad_rows = arrays.empty(rows, *rows.shape)
        arrays.scatter(grad_outputs, route_rows, grad_rows, router_weights)
        return None, grad_rows, arrays.dots(grad_outputs, route_rows, rows), None


class _GroupedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mlp: Mlp, phase: Phases, rows: Tensor, counts: list[int], *weights: Tensor
    ) -> Tensor:
        ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device="cpu")
        ctx.group = make_gemm_group(ends.to(rows.device, non_blocking=True), counts, weights, None)
        ctx.mlp, ctx.phase = mlp, phase
        output, pre_activation = MlpPass(mlp, ctx.group, weights, None).forward(rows, None)
        ctx.save_for_backward(rows, pre_activation, *weights)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, pre_activation, *weights = ctx.saved_tensors
        backward = MlpBackward(ctx.mlp, ctx.group, weights, None, ctx.needs_input_grad[4:])
        with ctx.phase("compute", waits_for_peers=False):
            backward.propagate_output_grad(grad_output.contiguous(), pre_activation)
            backward.compute_first_matrix_grad(rows)
            grad_rows = backward.compute_input_grad(None)
        return None, None, grad_rows, None, *backward.gradients


def in_two_phases(
    mlp: Mlp,
    balancer: Balancer,
    first: Lease,
    dispatcher: TokenDispatcher,
    x: Tensor,
    topk_weights: Tensor,
    weights: Weights,
) -> Tensor:
    def experts(rows: Tensor, counts: list[int], tensors: Weights) -> Tensor:
        with balancer.phase("compute", waits_for_peers=False):
            results: Tensor = _GroupedMlp.apply(mlp, balancer.phase, rows, counts, *tensors)
        return results

    counts = first.plan.slot_tokens[balancer.group.rank, : len(weights[0])].tolist()
    rows, router_weights, route_rows = _Dispatch.apply(first, dispatcher, x, topk_weights, *weights)
    rows = balancer.compute_dispatched(rows, counts, weights, experts)
    y: Tensor = _Combine.apply(dispatcher, rows, router_weights, route_rows)
    return y
