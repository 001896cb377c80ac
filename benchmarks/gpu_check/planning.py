"""Times counting, planning and rerouting in CUDA graphs, without the load exchange."""

import numpy as np
import torch

import trimtab
from gpu_check import timing
from gpu_check.metric import Metric
from gpu_check.workload import make_normal
from trimtab import Planner, Topology, _core
from virtual_ranks import VirtualRanks, call_of


def time_case(workload, ranks, popularity):
    """Return the microseconds of the count, the plan, the reroute and all three."""
    topology, call = ranks.topology, call_of(ranks.planner)
    rank = topology.ranks // 3
    routes = ranks.routes_of(rank, workload.sample_ids(popularity, workload.token_count))
    own_report = routes.report(call)
    reports = own_report.repeat(topology.ranks, 1)
    load = reports[:, _core.REPORT_HEADER_WORDS :][:, : topology.experts]
    load.copy_(torch.tensor(workload.sample_load(popularity, topology.ranks)))
    reports[rank] = own_report
    stages = [lambda: routes.report(call), lambda: routes.settle(reports), routes.reroute]
    times = [timing.measure_graph_microseconds(stage) for stage in stages]
    times.append(timing.measure_graph_microseconds(lambda: [stage() for stage in stages]))
    assert routes.plan == ranks.planner.plan(load.cpu().contiguous()), "the CPU's plan differs"
    return times


def measure(workload):
    rank_count, expert_count = workload.rank_count, workload.popularities.shape[1]
    prices = trimtab.cost_model(workload.large_model, "h100")
    one_slot = Topology(rank_count, expert_count, 1)
    configurations = [
        ("1 spare slot", one_slot, None),
        ("1 spare slot, with the cost model", one_slot, prices),
        ("2 spare slots", Topology(rank_count, expert_count, 2), None),
        ("2 spare slots, nodes of 8", Topology(rank_count, expert_count, 2, 8), None),
        ("default slots", Topology(min(rank_count, 8), expert_count), None),
    ]
    for index, (description, topology, cost_model) in enumerate(configurations):
        planner = Planner(topology, cost_model=cost_model)
        ranks = VirtualRanks("tile_stream", topology, [make_normal(1, 8)], planner=planner)
        times = np.array([time_case(workload, ranks, case) for case in workload.popularities])
        count, plan, reroute, total = np.median(times, 0).tolist()
        name, is_main = f"{topology.ranks} ranks, {expert_count} experts, {description}", index == 0
        yield Metric(f"{name}: plan and split", plan, "us", at_most=10 if is_main else None)
        yield Metric(f"{name}: plan and split, worst layer", float(times[:, 1].max()), "us")
        yield Metric(
            f"{name}: count, plan and reroute", total, "us", at_most=20 if is_main else None
        )
        if is_main:
            yield Metric(f"{name}: count", count, "us")
            yield Metric(f"{name}: reroute", reroute, "us")
