"""Timing on the GPU's own clock."""

import time
from collections import Counter
from itertools import pairwise
from statistics import median

import torch


def do_nothing():
    pass


def measure_microseconds(function, rounds=7, before=do_nothing, after=do_nothing):
    """Return the median time of the work that `function` puts on the current stream."""
    times = []
    for _ in range(1 + rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        # This keeps the GPU busy while the host enqueues, so that launch gaps are not timed.
        torch.cuda._sleep(2_000_000)
        start.record()
        function()
        end.record()
        after()
        torch.cuda.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return median(times[1:])


def measure_graph_microseconds(function, repeats=20):
    """Return the time of one call in a CUDA graph of `repeats` calls."""
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(repeats):
            function()
    return measure_microseconds(graph.replay) / repeats


def measure_step_milliseconds(functions, rounds=3, repeats=10):
    """Return each function's median wall-clock time, which includes the host's share.

    The functions take turns, so that all of them meet the same clock speeds.
    """
    times = {name: [] for name in functions}
    for _ in range(1 + rounds):
        for name, function in functions.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                function()
            torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start) / repeats)
    return {name: median(values[1:]) for name, values in times.items()}


def profile_kernels(function, repeats=10):
    """Return the milliseconds per call of each kernel, and of the gaps between kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            function()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    kernels = Counter()
    if not events:
        return kernels, None
    for event in events:
        kernels[event.name] += event.device_time / repeats / 1e3
    span = max(e.time_range.end for e in events) - min(e.time_range.start for e in events)
    return kernels, span / repeats / 1e3 - kernels.total()


def measure_sequence_milliseconds(functions, warm_up_count=8):
    """Return each function's time when they run back to back, after some of them have run once."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(functions) + 1)]
    for function in functions[-warm_up_count:]:
        function()
    events[0].record()
    for function, event in zip(functions, events[1:], strict=True):
        function()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]
