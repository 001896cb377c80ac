"""What `Experts` sends, what it saves, and when its host waits for a GPU."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import target
from harness import (
    HIDDEN,
    TOP_K,
    WIDTH,
    Twins,
    assert_close,
    batch,
    borrowed_routes,
    full_weights,
    on_ranks,
)
from trimtab import _core
from trimtab.torch import Balancer


def check_traffic_and_saved_tensors(mover):
    twins, (x, ids, topk_weights) = Twins(8, mover=mover, sms=2), batch(8, 0)
    saved = []
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        y = twins.layer(x, ids, topk_weights)
    plan, rank = twins.layer.last_plan, dist.get_rank()
    assert borrowed_routes(plan) > 0
    destinations = plan.reroute(ids.cpu(), rank) // plan.topology.slots
    received, _, _, send_counts, _ = all_to_all.call_args_list[0].args
    assert send_counts == [(destinations == peer).any(1).sum() for peer in range(2)]
    assert all_to_all.call_count == 2
    row_count = plan.slot_tokens[rank].sum()
    assert len(received) < row_count
    saved_count = sum(tensor.numel() for tensor in saved if tensor.dim() == 2)
    assert saved_count == len(received) * (HIDDEN + TOP_K) + row_count * 2 * WIDTH
    twins.check_step(x, ids, topk_weights, y)


@pytest.mark.gpu_check
def test_sends_a_token_once_per_rank_and_saves_only_it_and_the_pre_activation(mover):
    on_ranks(2, check_traffic_and_saved_tensors, mover)


def check_different_top_k(mover):
    twins, (x, ids, topk_weights) = Twins(6, mover=mover, sms=2), batch(6, 0)
    top_k = (3, 1, 0)[dist.get_rank()]
    twins.check_step(x, ids[:, :top_k], topk_weights.detach()[:, :top_k].requires_grad_())
    twins.check_weight_gradients()


def test_ranks_may_differ_in_top_k(mover):
    on_ranks(3, check_different_top_k, mover)


def check_repeated_backward(mover):
    twins, inputs = Twins(4, mover=mover, sms=2), batch(4, 0)
    y = twins.layer(*inputs)
    torch.autograd.grad(y.sum(), twins.layer.gate_up_proj, retain_graph=True)
    twins.check_step(*inputs, y)
    twins.check_weight_gradients()


def test_backward_leaves_the_saved_tensors_intact(mover):
    on_ranks(2, check_repeated_backward, mover)


def check_autocast_between_steps_in_flight(mover):
    twins, calls = Twins(4, mover=mover, sms=2), []
    for step in range(4):
        inputs = batch(4, step)
        with torch.autocast(target.DEVICE, torch.bfloat16, enabled=step % 2 == 1):
            calls.append((*inputs, twins.layer(*inputs)))
    twins.dtype = torch.bfloat16
    for call in calls:
        twins.check_step(*call)
    twins.check_weight_gradients()
    assert len(twins.layer.balancer.history) == 4


@pytest.mark.gpu_check
def test_autocast_may_change_between_steps_in_flight(mover):
    on_ranks(2, check_autocast_between_steps_in_flight, mover)


def forbid_host_synchronization():
    stack = ExitStack()
    for owner, name in [
        (_core.CudaRoutes, "download"),
        (torch.Tensor, "cpu"),
        (torch.Tensor, "tolist"),
    ]:
        stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(name)))
    if target.DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
    return stack


def check_one_rank_without_waiting():
    twins, inputs = Twins(4, dtype=torch.bfloat16), batch(4, 0, dtype=torch.bfloat16)
    with forbid_host_synchronization():
        y = twins.layer(*inputs)
        torch.autograd.grad(y.sum(), twins.layer.gate_up_proj, retain_graph=True)
    twins.check_step(*inputs, y)


def check_balancer_without_waiting():
    full, ids = full_weights(4)[1], batch(4, 0)[1]
    balancer = Balancer(4, [full], cost_model=None)
    own = full[balancer.home_experts].requires_grad_()
    with forbid_host_synchronization():
        step = balancer.plan(ids)
        step.move(own)
        step.reroute()
        step.compute(lambda home, borrow: borrow()[0].clone()).sum().backward()
    replica_counts = [(step.plan.slot_expert[:, -1] == e).sum() for e in balancer.home_experts]
    assert step.plan.copies == 1
    assert own.grad[:, 0, 0].tolist() == replica_counts


@pytest.mark.kernels
def test_the_default_path_does_not_wait_for_the_gpu_without_a_host_side_dispatcher():
    if target.DEVICE == "cpu" or torch.cuda.get_device_capability()[0] in (9, 10):
        on_ranks(1, check_one_rank_without_waiting)
    on_ranks(2, check_balancer_without_waiting)


def check_gradient_is_not_copied():
    weight, gradients = full_weights(2)[1].requires_grad_(), []
    balancer = Balancer(2, [weight])
    step = balancer.plan(batch(2, 0)[1])
    step.move(weight)

    def compute(home, borrow):
        home[0].register_hook(gradients.append)
        return home[0].square()

    (gradient,) = torch.autograd.grad(step.compute(compute).sum(), weight)
    assert gradient.data_ptr() == gradients[0].data_ptr()
    assert_close(gradient, 2 * weight)


@pytest.mark.all_backends
def test_the_weight_gradient_is_not_copied_without_replicas():
    on_ranks(1, check_gradient_is_not_copied)
