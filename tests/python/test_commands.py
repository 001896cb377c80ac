import json
import re
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from target import NAME, ROOT
from trimtab.cli import main
from trimtab.commands import bench_layer

FIRST = np.random.default_rng(0).choice(7, (240, 2, 1), p=[0.45, 0.3] + [0.05] * 5)
IDS = (FIRST + np.arange(2)).astype(np.uint8)
SMALL = ["--hidden", "16", "--ffn", "8"]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def python(*arguments):
    """Also shows that it exits."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def trace(tmp_path):
    np.savez(tmp_path / "[red]trace.npz", topk_ids=IDS, num_experts=8)
    return tmp_path / "[red]trace.npz"


def test_demo():
    output = python("-m", "trimtab", "demo", "--steps", 2)
    before, after = map(float, re.search(r"max / mean\) +(\S+) +(\S+)", output).groups())
    assert before > 1.3
    assert after < 1.02
    assert float(output.split()[-1]) < 1e-4


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["own-ranks", "torchrun"])
def test_bench_layer_as_json(trace, launcher):
    report = json.loads(
        python(
            *launcher,
            "-m",
            "trimtab",
            "bench",
            "layer",
            "--trace",
            trace,
            "--ranks",
            2,
            "--json",
            *SMALL,
        )
    )
    expected = np.mean([np.bincount(IDS[:, layer].ravel() // 4).max() / 240 for layer in range(2)])
    assert report["imbalance_before"] == pytest.approx(expected)
    assert report["imbalance_after"] < 1.01
    assert report["copies"] == 1
    assert report["peak_activation_bytes_after"] < report["peak_activation_bytes_before"]
    assert len(report["runs"]["balanced"]["compute_ms"]) == 2


def run_rank_into(path, *arguments):
    with path.open("a") as file, redirect_stdout(file):
        bench_layer._run_rank(*arguments)


@pytest.mark.kernels
@pytest.mark.skipif(NAME != "emulated", reason="it would start CPU ranks")
def test_bench_layer_through_the_cuda_kernels(trace, tmp_path):
    """The ranks fork from the tests' server, which has loaded the emulator."""
    options = ["--trace", str(trace), "--ranks", "2", "--json", *SMALL]
    with mock.patch(
        "trimtab.commands.bench_layer._run_rank", partial(run_rank_into, tmp_path / "out")
    ):
        main(["bench", "layer", *options])
    report = json.loads((tmp_path / "out").read_text())
    assert report["imbalance_after"] < 1.01 < report["imbalance_before"]


@pytest.mark.real_gpu
def test_commands_on_gpus(trace):
    pytest.importorskip("rich")
    gpus = torch.cuda.device_count()
    assert "GPU rank" in python("-m", "trimtab", "demo", "--ranks", gpus, "--steps", 2)
    report = json.loads(
        python("-m", "trimtab", "bench", "layer", "--trace", trace, "--ranks", gpus, "--json")
    )
    assert report["device"] == "cuda"
    assert report["runs"]["balanced"]["slowest_compute_ms"] > 0


def test_bench_layer_claims_no_wall_clock_gain_on_shared_cores(trace):
    script = (
        "import os, sys, trimtab.cli; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        "trimtab.cli.main()"
    )
    output = python("-c", script, "bench", "layer", "--trace", trace, "--ranks", 3, *SMALL)
    assert "3 ranks outnumber the 1 core" in output
    assert "compute of the slowest" in output
    assert "step, ms" not in output


def test_the_python_example_runs():
    assert python(*TORCHRUN, ROOT / "examples/python/own_dispatcher.py").count("gradient norm") == 2


@pytest.mark.parametrize(
    ("array", "message"), [(np.ones((48, 128), int), "holds counts"), (IDS[:40], "too few for 50")]
)
def test_bench_layer_needs_enough_ids(tmp_path, array, message):
    np.save(tmp_path / "trace.npy", array)
    with pytest.raises(SystemExit, match=f"trace.npy.*{message}"):
        main(["bench", "layer", "--trace", str(tmp_path / "trace.npy"), "--ranks", "50"])
