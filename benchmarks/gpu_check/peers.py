"""Times the transfer of one hot expert between GPUs, to one rank and then to all."""

from functools import partial

import torch
import torch.distributed as dist

from gpu_check import timing
from gpu_check.metric import Metric
from gpu_check.workload import make_normal
from trimtab.torch import Balancer

RANK_COUNT = torch.cuda.device_count()


def transfer(step, weight):
    step.move(weight)
    step.compute(lambda home, borrow: borrow()[0][:, :1].clone())


def measure(workload):
    rank_count, weight = dist.get_world_size(), make_normal(1, workload.large_transfer_values)
    for mover in ("tile_stream", "copy_engine"):
        for domain_size in sorted({2, rank_count}):
            balancer = Balancer(
                rank_count,
                [weight],
                spare_slots=1,
                domain_size=domain_size,
                mover=mover,
                trainable=False,
                cost_model=None,
            )
            step = balancer.plan(torch.zeros(1000, 1, dtype=torch.int32, device=weight.device))
            microseconds = timing.measure_microseconds(partial(transfer, step, weight))
            # The last rank of a relay finishes last.
            dist.all_reduce(
                slowest := torch.tensor(microseconds, device=weight.device), dist.ReduceOp.MAX
            )
            name = f"{mover}: each of {step.plan.copies} replicas of one expert"
            yield Metric(name, weight.nbytes / slowest.item() / 1e3, "GB/s")
