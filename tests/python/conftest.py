import multiprocessing
import multiprocessing.forkserver
import os
from pathlib import Path

import pytest

import target


def pytest_configure(config):
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(
            None,
            [
                str(Path(__file__).parent),
                str(target.ROOT / "examples/python"),
                str(target.ROOT / "benchmarks"),
                os.environ.get("PYTHONPATH"),
            ],
        )
    )
    multiprocessing.set_forkserver_preload(["target", "trimtab.torch", "pytest", "torch._dynamo"])
    multiprocessing.forkserver.ensure_running()


def pytest_collection_modifyitems(config, items):
    wanted = {
        "cpu": lambda marks: not marks & {"kernels", "real_gpu"},
        "emulated": lambda marks: (
            marks & {"kernels", "mover", "all_backends"} and "real_gpu" not in marks
        ),
        "cuda": lambda marks: marks & {"kernels", "real_gpu", "gpu_check", "all_backends"},
    }[target.NAME]
    kept = [
        item
        for item in items
        if wanted({mark.name for mark in item.iter_markers()} | set(item.fixturenames))
    ]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture(params=target.MOVERS)
def mover(request):
    return request.param
