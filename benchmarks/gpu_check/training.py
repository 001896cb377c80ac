"""Trains a layer unbalanced and balanced, on every GPU or on four ranks that share one."""

import time
from statistics import mean, median

import torch
import torch.distributed as dist

import target
from gpu_check.metric import Metric
from gpu_check.workload import make_expert_weights, make_normal
from trimtab.torch import Experts
from trimtab.traces import TokenTrace

HAS_SEVERAL_GPUS = torch.cuda.device_count() > 1
RANK_COUNT = torch.cuda.device_count() if HAS_SEVERAL_GPUS else 4
STEP_COUNT = 6


def get_ids(workload, step):
    """Return this rank's share of one recorded layer, or else ids drawn from its popularity."""
    rank, rank_count = dist.get_rank(), dist.get_world_size()
    if isinstance(recording := workload.recording, TokenTrace):
        share = len(recording.ids) // rank_count
        ids = recording.ids[rank * share :][: min(share, workload.token_count)]
        return torch.tensor(ids[:, step % ids.shape[1]], device=target.DEVICE).long()
    popularity = workload.popularities[step % len(workload.popularities)]
    token_count = workload.token_count // (1 if HAS_SEVERAL_GPUS else rank_count)
    return workload.sample_ids(popularity, token_count, seed=rank)


def train(workload, **options):
    """Return the losses, the plans and the median step time."""
    model, expert_count = workload.small_model, workload.popularities.shape[1]
    torch.manual_seed(dist.get_rank())
    home = torch.arange(expert_count) * dist.get_world_size() // expert_count
    weights = make_expert_weights(int((home == dist.get_rank()).sum()), model)
    layer = Experts(*weights, experts=expert_count, **options)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-3, fused=True)
    x = make_normal(workload.token_count, model.hidden)
    losses, plans, seconds = [], [], []
    for step in range(STEP_COUNT):
        ids = get_ids(workload, step % 2)
        topk_weights = torch.rand(ids.shape, device=ids.device).softmax(1)
        dist.barrier()
        start = time.perf_counter()
        y = layer(x[: len(ids)], ids, topk_weights)
        loss = (y - x[: len(ids)]).float().square().mean()
        loss.backward()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        optimizer.step()
        optimizer.zero_grad()
        plans.append(layer.last_plan)
    return torch.tensor(losses), plans, 1e3 * median(seconds[1:])


def measure(workload):
    expected, _, unbalanced_ms = train(workload, policy="none")
    if HAS_SEVERAL_GPUS:
        yield Metric("unbalanced: forward and backward", unbalanced_ms, "ms")
    for mover in ("tile_stream", "copy_engine"):
        losses, plans, milliseconds = train(workload, mover=mover, cost_model=None)
        difference = float((losses / expected - 1).abs().max())
        assert all(plan.copies > 0 for plan in plans), f"{mover}: a step made no replica"
        assert losses[-2] < losses[0], f"{mover}: the loss did not fall: {losses.tolist()}"
        assert difference < 1e-2, f"{mover}: losses {losses.tolist()}, expected {expected.tolist()}"
        yield Metric(f"{mover}: imbalance before", mean(p.imbalance_before for p in plans), "")
        yield Metric(f"{mover}: imbalance after", mean(p.imbalance for p in plans), "")
        yield Metric(
            f"{mover}: largest relative difference from the unbalanced loss", difference, ""
        )
        if HAS_SEVERAL_GPUS:
            yield Metric(f"{mover}: forward and backward", milliseconds, "ms")
