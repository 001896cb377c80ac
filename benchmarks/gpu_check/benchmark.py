"""Runs one benchmark, and appends each metric to a JSON Lines file as soon as it is measured."""

import argparse
import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import torch.distributed as dist

from gpu_check.workload import Workload
from harness import on_ranks


def record_metrics(measure, workload, path):
    for metric in measure(workload):
        if not dist.is_initialized() or dist.get_rank() == 0:
            with path.open("a") as file:
                print(json.dumps(asdict(metric)), file=file)


def run_benchmark(name, workload, path):
    """A module that defines `RANK_COUNT` runs on that many ranks."""
    module = import_module(f"gpu_check.{name}")
    if hasattr(module, "RANK_COUNT"):
        on_ranks(module.RANK_COUNT, record_metrics, module.measure, workload, path)
    else:
        record_metrics(module.measure, workload, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("output", type=Path)
    parser.add_argument("--trace", type=Path)
    options = parser.parse_args()
    # The ranks import the function by its module's name, which must not be __main__.
    import_module("gpu_check.benchmark").run_benchmark(
        options.name, Workload(options.trace), options.output
    )
