"""Tests and times the installed trimtab on this machine's GPUs, and writes one report."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

import torch

from gpu_check.report import write_report
from gpu_check.stage import Stage, get_metrics_path, run_stage

TEST_MODULES = [
    *(
        "kernels",
        "activation",
        "virtual_ranks",
        "experts",
        "dispatch",
        "faults",
        "graphs",
        "nccl",
        "balancer",
    ),
    *("modes", "rehoming", "schedule", "recorder", "composition", "megatron", "commands"),
]
# With the tests' time these add up to under five minutes. A stage also gets the time that earlier
# stages left unused.
BENCHMARK_TIMEOUTS = {
    "layer": 30,
    "planning": 20,
    "transfers": 20,
    "balance": 20,
    "training": 35,
    "peers": 20,
}
TEST_TIMEOUT_SECONDS = 150


def list_gpus():
    """Return the GPUs that PyTorch can use."""
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpus = [f"{gpu.name}, {gpu.total_memory >> 20} MiB" for gpu in properties]
    return gpus or sys.exit("gpu-check needs an NVIDIA GPU, but PyTorch finds none")


def get_driver_version():
    return subprocess.getoutput(
        "nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader"
    )


def make_pytest_command(modules, *options):
    paths = [f"tests/python/test_{module}.py" for module in modules]
    return [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-pno:cacheprovider",
        *paths,
        *options,
    ]


def make_sanitizer_stage(tool, selection):
    sanitizer = shutil.which("compute-sanitizer")
    options = f"--tool {tool} --error-exitcode 1 --report-api-errors no --kernel-name kns=trimtab"
    return Stage(
        tool,
        [str(sanitizer), *options.split(), *make_pytest_command(TEST_MODULES[:3], "-k", selection)],
        TEST_TIMEOUT_SECONDS,
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        None if sanitizer else "compute-sanitizer is not on the PATH",
    )


def make_stage_groups(options, gpu_count):
    """Return lists of stages that run at the same time. Each timing has the GPUs to itself."""
    worker_count = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
    tests = Stage(
        "tests",
        make_pytest_command(TEST_MODULES, f"-n{worker_count}", "--dist=worksteal", "--durations=5"),
        TEST_TIMEOUT_SECONDS,
        {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
    )
    groups = [
        [
            tests,
            make_sanitizer_stage("memcheck", "not (graph or absent or waiting or 1024 or relays)"),
            make_sanitizer_stage("racecheck", "eight_ranks or (plans and 256) or orders"),
        ]
    ]
    for name, timeout in BENCHMARK_TIMEOUTS.items():
        path = get_metrics_path(options.output_directory, name)
        command = [sys.executable, "-m", "gpu_check.benchmark", name, str(path)]
        command += ["--trace", str(options.trace)] if options.trace else []
        skip_reason = "it needs several GPUs" if name == "peers" and gpu_count < 2 else None
        groups.append([Stage(name, command, timeout, skip_reason=skip_reason)])
    return groups


def main():
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--output-directory", type=Path, required=True)
    parser.add_argument(
        "--commit", default="unknown", help="the commit that the wheel was built from"
    )
    parser.add_argument("--trace", type=Path, help="top-k ids, or totals [layers, experts]")
    names = ["tests", "memcheck", "racecheck", *BENCHMARK_TIMEOUTS]
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    if options.trace and not options.trace.exists():
        parser.error(f"the trace {options.trace} does not exist")
    gpus = list_gpus()
    system = {
        "GPUs": f"{len(gpus)} x {'; '.join(sorted(set(gpus)))}",
        "driver": get_driver_version(),
        "commit": options.commit,
        "PyTorch": torch.__version__,
        "Python": platform.python_version(),
        "routing": options.trace.name if options.trace else "generated",
        "date": date.today().isoformat(),
    }
    options.output_directory.mkdir(parents=True, exist_ok=True)
    results, deadline = [], time.monotonic()
    for group in make_stage_groups(options, len(gpus)):
        deadline += max(stage.timeout_seconds for stage in group)
        timeout = deadline - time.monotonic()
        stages = [replace(s, timeout_seconds=timeout) for s in group if s.name in options.stages]
        with ThreadPoolExecutor() as pool:
            for result in pool.map(
                partial(run_stage, output_directory=options.output_directory), stages
            ):
                print(f"{result.name}: {result.status} after {result.seconds:.0f} s", flush=True)
                results.append(result)
                write_report(system, results, options.output_directory)
    print(f"The report is {options.output_directory / 'report.md'}")
    return int(any(result.status not in ("passed", "skipped") for result in results))


if __name__ == "__main__":
    sys.exit(main())
