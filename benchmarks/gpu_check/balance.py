"""Times each rank's expert GEMMs under a plan, one rank after another on one GPU."""

from functools import partial

import numpy as np
import torch

import trimtab
from gpu_check import timing
from gpu_check.metric import Metric
from gpu_check.workload import make_expert_weights, make_normal
from trimtab import Planner, Topology
from trimtab.torch.grouped_gemm import UNUSED_SLOT, make_gemm_group


def run_gemms(groups, operands):
    for group, (gate_up, down), buffers in groups:
        rows, inner, activated = (operand[: group.row_count] for operand in operands)
        for left, matrices in (
            (rows, gate_up.mT),
            (activated, down.mT),
            (rows, down),
            (inner, gate_up),
        ):
            group.multiply(left, matrices)
        group.compute_weight_grad(inner, rows, buffers[0])
        group.compute_weight_grad(rows, activated, buffers[1])


def make_groups(plan, rank, weights, gradients):
    """Yield the local experts and the replicas as the layer computes them."""
    first_replica = plan.topology.home_slots
    for slots in (slice(first_replica), slice(first_replica, None)):
        counts, experts = plan.slot_tokens[rank, slots], plan.slot_expert[rank, slots]
        if (experts >= 0).any():
            ends = torch.tensor(counts.cumsum(), dtype=torch.int32, device=weights[0].device)
            own = [weight[slots] for weight in weights]
            group = make_gemm_group(
                ends, np.where(experts >= 0, counts, UNUSED_SLOT).tolist(), own, None
            )
            yield group, own, [gradient[slots] if slots.start else None for gradient in gradients]


def measure(workload):
    popularity, model = workload.popularities[len(workload.popularities) // 2], workload.large_model
    topology = Topology(workload.rank_count, len(popularity), 1)
    load = workload.sample_load(popularity, topology.ranks)
    weights, gradients = (make_expert_weights(topology.slots, model) for _ in range(2))
    for policy, round_count in (("none", 1), ("spill", 5)):
        plan = Planner(topology, policy, cost_model=trimtab.cost_model(model, "h100")).plan(load)
        row_count = int(plan.slot_tokens.sum(1).max())
        operands = [make_normal(row_count, n) for n in (model.hidden, 2 * model.ffn, model.ffn)]
        steps = [
            partial(run_gemms, list(make_groups(plan, rank, weights, gradients)), operands)
            for rank in range(topology.ranks)
        ]
        # A power-limited GPU's clock drifts, so each round takes the ranks in another order.
        times = np.zeros((round_count, len(steps)))
        for round_index, row in enumerate(times):
            order = np.random.default_rng(round_index).permutation(len(steps))
            row[order] = timing.measure_sequence_milliseconds([steps[rank] for rank in order])
        times = np.median(times, 0)
        yield Metric(f"{policy}: imbalance in tokens", plan.imbalance, "")
        yield Metric(f"{policy}: the slowest rank's GEMMs", float(times.max()), "ms")
        yield Metric(
            f"{policy}: the slowest rank over the mean",
            float(times.max() / times.mean() - 1),
            "%",
            at_most=0.03 if policy == "spill" else None,
        )
