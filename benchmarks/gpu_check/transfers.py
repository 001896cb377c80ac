"""Times weight transfer and gradient reduction within one GPU, which says nothing of NVLink."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.nn.functional import grouped_mm

from gpu_check import timing
from gpu_check.metric import Metric
from gpu_check.workload import TOP_K, count_parameters, make_expert_weights, make_normal
from trimtab import Topology
from virtual_ranks import DEVICE, VirtualRanks, stream

# A reduction reads two operands and writes one, where a copy reads one.
TRAFFIC_OVER_COPY = {"move_weights": 1, "return_gradients": 1.5}


class OneReplica:
    """Rank 0 owns an expert and rank 1 has its replica. Only rank 0's work is to be timed."""

    def __init__(self, mover, weight, sm_count, method):
        self._ranks = VirtualRanks(mover, Topology(2, 2, 1), [weight], sm_count)
        self._routes = self._ranks.plan(torch.zeros(2, 10, 1, dtype=torch.int32, device=DEVICE))
        self._weights, self._method = [weight], method

    def _start(self, rank, stages):
        ticket = self._ranks.start(self._method, self._routes[rank], self._weights, stages)
        return partial(self._ranks.movers[rank].wait, ticket, stream())

    def start_owner(self):
        """Return the function that waits for the transfer."""
        return self._start(0, (0, 99))

    def measure(self, function):
        return timing.measure_microseconds(
            function,
            before=lambda: self._start(1, (0, 1))(),
            after=lambda: self._start(1, (1, 99))(),
        )


@contextmanager
def carve_out_sms(sm_count):
    torch._C._set_sm_carveout_experimental(sm_count)
    yield
    torch._C._set_sm_carveout_experimental(None)


def measure_bandwidth(workload, size_name, value_count):
    weight = make_normal(1, value_count)
    copy_us = timing.measure_microseconds(partial(torch.empty_like(weight).copy_, weight))
    yield Metric(
        f"{size_name}: a plain copy, reads and writes", 2 * weight.nbytes / copy_us / 1e3, "GB/s"
    )
    for mover in ("tile_stream", "copy_engine"):
        for method, traffic in TRAFFIC_OVER_COPY.items():
            uses_sms = (mover, method) != ("copy_engine", "move_weights")
            for sm_count in workload.sm_counts[: None if uses_sms else 1]:
                replica = OneReplica(mover, weight, sm_count, method)
                microseconds = replica.measure(lambda start=replica.start_owner: start()())
                has_target = value_count == workload.large_transfer_values and (
                    sm_count == workload.sm_counts[-1] or not uses_sms
                )
                sms = f" on {sm_count} SMs" if uses_sms else ""
                yield Metric(
                    f"{size_name}: {mover} {method}{sms}, of a plain copy",
                    traffic * copy_us / microseconds,
                    "%",
                    at_least=0.9 if has_target else None,
                )


def measure_interference(workload, mover):
    """Yield the time from the start of one expert's transfer to the end of the first GEMM."""
    model, sm_count = workload.large_model, workload.sm_counts[0]
    rows, matrices = (
        make_normal(workload.token_count * TOP_K, model.hidden),
        make_expert_weights(4, model)[0],
    )
    ends = torch.arange(1, 5, dtype=torch.int32, device=DEVICE) * (len(rows) // 4)
    run_gemm = partial(grouped_mm, rows, matrices.mT, offs=ends)
    replica = OneReplica(mover, make_normal(1, count_parameters(model)), sm_count, "move_weights")

    def overlap():
        wait = replica.start_owner()
        run_gemm()
        wait()

    def join_first():
        replica.start_owner()()
        run_gemm()

    yield Metric(f"{mover}: the GEMM alone", timing.measure_microseconds(run_gemm), "us")
    yield Metric(f"{mover}: the GEMM beside a transfer", replica.measure(overlap), "us")
    yield Metric(f"{mover}: the GEMM after joining the transfer", replica.measure(join_first), "us")
    if mover == "tile_stream":
        with carve_out_sms(sm_count):
            yield Metric(f"{mover}: the GEMM with an SM carve-out", replica.measure(overlap), "us")


def measure(workload):
    for value_count in (workload.large_transfer_values, count_parameters(workload.large_model)):
        yield from measure_bandwidth(workload, f"{2 * value_count / 2**20:.0f} MiB", value_count)
    for mover in ("tile_stream", "copy_engine"):
        yield from measure_interference(workload, mover)
