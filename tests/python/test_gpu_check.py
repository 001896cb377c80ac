"""The code of `make gpu-check` runs: its stages on a CPU, and its benchmarks on the emulator."""

import json
import sys
from collections import Counter
from contextlib import nullcontext
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
from gpu_check import __main__ as check
from gpu_check import timing, transfers
from gpu_check.benchmark import record_metrics
from gpu_check.stage import Stage
from gpu_check.workload import LayerCase, Workload

from harness import on_ranks
from trimtab.costs import Model


def test_reports_every_stage_after_a_failure_and_a_timeout(monkeypatch, tmp_path):
    metric = {"name": "plan", "value": 12.5, "unit": "us", "at_most": 10}
    write_metric = (
        f"print({json.dumps(metric)!r}, file=open({str(tmp_path / 'layer.jsonl')!r}, 'w'))"
    )
    scripts = {
        "planning": ("import time; time.sleep(600)", 0.2),
        "tests": ("raise SystemExit('a test failed')", 60),
        "layer": (write_metric, 60),
    }
    groups = [[Stage(name, [sys.executable, "-c", code], s)] for name, (code, s) in scripts.items()]
    monkeypatch.setattr(check, "list_gpus", lambda: ["Some GPU"])
    monkeypatch.setattr(check, "make_stage_groups", lambda *_: groups)
    monkeypatch.setattr(
        sys, "argv", ["", "--output-directory", str(tmp_path), "--commit", "abc123"]
    )
    assert check.main() == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert [stage["status"] for stage in report["stages"]] == ["timed out", "failed", "passed"]
    text = (tmp_path / "report.md").read_text()
    for part in ("1 x Some GPU", "abc123", "a test failed", "| 12.5 us | at most 10 us: missed |"):
        assert part in text


def test_timeouts_add_up_to_under_five_minutes():
    assert check.TEST_TIMEOUT_SECONDS + sum(check.BENCHMARK_TIMEOUTS.values()) < 300


def call_once(function, rounds=1, before=timing.do_nothing, after=timing.do_nothing):
    for call in (before, function, after):
        call()
    return 1.0


def run_without_timing(name, workload, path):
    with (
        mock.patch.multiple(
            timing,
            measure_microseconds=call_once,
            measure_graph_microseconds=call_once,
            measure_sequence_milliseconds=lambda functions: list(map(call_once, functions)),
            measure_step_milliseconds=lambda steps: {n: call_once(f) for n, f in steps.items()},
            profile_kernels=lambda _: (Counter(row_kernel=1, activation_kernel=1), 0),
        ),
        mock.patch.object(transfers, "carve_out_sms", nullcontext),
    ):
        record_metrics(import_module(f"gpu_check.{name}").measure, workload, path)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "rank_count", "target_count"),
    [
        ("layer", 1, 1),
        ("planning", 1, 2),
        ("transfers", 1, 4),
        ("balance", 1, 1),
        ("training", 2, 0),
        ("peers", 3, 0),
    ],
)
def test_benchmark_runs_at_a_tiny_size(name, rank_count, target_count, tmp_path):
    np.save(tmp_path / "totals.npy", 1000 * np.arange(1, 33).reshape(2, 16))
    model = Model(hidden=16, ffn=8, experts=16, top_k=8)
    workload = Workload(
        tmp_path / "totals.npy",
        4,
        16,
        model,
        model,
        1000,
        (2,),
        [LayerCase("tiny", model, 4, 16, 0.5)],
    )
    on_ranks(rank_count, run_without_timing, name, workload, tmp_path / "metrics")
    metrics = [json.loads(line) for line in (tmp_path / "metrics").read_text().splitlines()]
    assert len(metrics) > target_count
    assert sum(bool(m["at_least"] or m["at_most"]) for m in metrics) == target_count
