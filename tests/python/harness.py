"""Starts ranks, makes their inputs, and checks them against a single-process model."""

import os
import re
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import silu

import target
from trimtab.commands.launch import Cluster
from trimtab.torch import Experts

HIDDEN, WIDTH, TOP_K = 32, 16, 3
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


class SharedGpuCluster(Cluster):
    """NCCL accepts several ranks on one GPU if each claims a host of its own."""

    def _run_rank(self, local_rank, function, store):
        os.environ.update(
            NCCL_HOSTID=f"rank{local_rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
        )
        super()._run_rank(local_rank, function, store)


def on_ranks(ranks, function, *arguments, timeout=60, needs_nccl=False):
    """Over NCCL if each rank can have a GPU; else over Gloo, sharing the GPU if there is one."""
    on_gpus = target.DEVICE == "cuda" and torch.cuda.device_count() >= ranks
    cluster_type = SharedGpuCluster if needs_nccl and not on_gpus else Cluster
    cluster = cluster_type(ranks, ranks, on_gpus or needs_nccl, timedelta(seconds=timeout))
    cluster.run(partial(function, *arguments))


def run_snippets(page, language, **scope):
    """Blocks marked `python` need only trimtab; those marked `py` need a framework's model."""
    text = (target.ROOT / page).read_text()
    snippets = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(snippet, scope)
    return scope


def can_send(ranks):
    """Gloo has no point-to-point calls for GPU tensors, so ranks that share a GPU lack them."""
    return target.DEVICE == "cpu" or torch.cuda.device_count() >= ranks


def randn(seed, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(
        target.DEVICE, dtype
    )


def full_weights(experts, seed=0, dtype=torch.float32):
    gate_up = randn(seed, experts, 2 * WIDTH, HIDDEN) / HIDDEN**0.5
    return gate_up.to(dtype), (randn(seed + 1000, experts, HIDDEN, WIDTH) / WIDTH**0.5).to(dtype)


def batch(experts, step, tokens=60, dtype=torch.float32):
    """This rank's x, ids and gates. The hot expert moves each step; ids repeat, and some are -1."""
    seed = 100 * step + dist.get_rank()
    popularity = torch.ones(experts)
    popularity[3 * step % experts] = 2 * experts
    random = torch.Generator().manual_seed(seed)
    ids = torch.multinomial(
        popularity.expand(tokens, -1), TOP_K, replacement=True, generator=random
    )
    ids[::5, 1] = -1
    x, gates = randn(seed, tokens, HIDDEN, dtype=dtype), randn(seed + 1, tokens, TOP_K)
    return x.requires_grad_(), ids.to(target.DEVICE), gates.requires_grad_()


def leaves(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def dense(x, ids, gates, gate_up, down):
    gate, up = torch.einsum("th,eih->tei", x, gate_up).chunk(2, -1)
    results = torch.einsum("tei,ehi->teh", silu(gate) * up, down)
    chosen = ids[..., None] == torch.arange(len(down), device=ids.device)
    return torch.einsum("tk,tke,teh->th", gates, chosen.double(), results)


def assert_close(ours, reference, dtype=torch.float32, layers=1):
    assert ours.shape == reference.shape
    error = (ours.double() - reference).norm() / reference.norm().clamp_min(1e-30)
    assert error < layers * TOLERANCE[dtype], f"relative error {error:.1e}"


def summed(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def borrowed_routes(plan):
    return int(plan.slot_tokens[:, plan.topology.home_slots :].sum())


class Twins:
    """A layer, and the float64 single-process model that it must equal."""

    def __init__(self, experts, seed=0, dtype=torch.float32, **options):
        weights, options = full_weights(experts, seed, dtype), {"cost_model": None} | options
        self.layer, self.weights = Experts.from_full(*weights, **options), leaves(*weights)
        self.experts, self.dtype = experts, dtype
        mover = self.layer.balancer._pool.mover
        for slots in (*mover.weight_slots, *mover.gradient_slots):
            slots is None or slots.fill_(torch.nan)
        summed(weights[0]).cpu()

    def check_step(self, x, ids, gates, y=None):
        y = self.layer(x, ids, gates) if y is None else y
        y.float().square().sum().backward()
        dense_x, dense_gates = leaves(x, gates)
        dense_y = dense(dense_x, ids, dense_gates, *self.weights)
        dense_y.square().sum().backward()
        assert_close(y, dense_y, self.dtype)
        for ours, reference in ((x, dense_x), (gates, dense_gates)):
            if ours.requires_grad:
                assert_close(ours.grad, reference.grad, self.dtype)

    def check_weight_gradients(self):
        for ours, reference in zip(self.layer.full_grads().values(), self.weights, strict=True):
            assert_close(ours, summed(reference.grad), self.dtype)

    def check_balanced_step(self, step=0, tokens=60):
        self.check_step(*batch(self.experts, step, tokens, self.dtype))
        assert borrowed_routes(self.layer.last_plan) > 0
        self.check_weight_gradients()
