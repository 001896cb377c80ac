"""A command with a timeout, whose failure is recorded and stops nothing."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field

from gpu_check.metric import Metric

LOG_TAIL_LINES = 40


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    timeout_seconds: float
    environment: dict[str, str] = field(default_factory=dict)
    skip_reason: str | None = None


@dataclass(frozen=True)
class StageResult:
    name: str
    status: str  # "passed", "failed", "timed out" or "skipped"
    seconds: float
    log_tail: list[str]
    metrics: list[Metric]


def get_metrics_path(output_directory, name):
    return output_directory / f"{name}.jsonl"


def run_command(stage, log):
    """Return the stage's status. Its whole process group ends with it."""
    try:
        process = subprocess.Popen(
            stage.command,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | stage.environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        print(error, file=log)
        return "failed"
    try:
        return "passed" if process.wait(stage.timeout_seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_stage(stage, output_directory):
    if stage.skip_reason:
        return StageResult(stage.name, "skipped", 0, [stage.skip_reason], [])
    log_path = output_directory / f"{stage.name}.log"
    metrics_path = get_metrics_path(output_directory, stage.name)
    metrics_path.write_text("")
    start = time.monotonic()
    with log_path.open("w") as log:
        status = run_command(stage, log)
    metrics = [Metric(**json.loads(line)) for line in metrics_path.read_text().splitlines()]
    metrics_path.unlink()
    log_tail = log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
    return StageResult(stage.name, status, time.monotonic() - start, log_tail, metrics)
