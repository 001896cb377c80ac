"""What the tests run on, from TRIMTAB_TEST_ON. Import it before trimtab.

cpu       the installed package on CPU ranks
emulated  the CUDA back end's own code, built over tests/emulator, on CPU tensors
cuda      the installed package on GPUs
"""

import importlib.util
import os
import sys
from pathlib import Path

import torch

NAME = os.environ.get("TRIMTAB_TEST_ON", "cpu")
STRESS = os.environ.get("TRIMTAB_STRESS") == "1"  # the full runs, of which CI has a slice
ROOT = Path(__file__).parents[2]
DEVICE = {"cpu": "cpu", "emulated": "cpu", "cuda": "cuda"}[NAME]
MOVERS = ["shared_memory", "distributed"] if NAME == "cpu" else ["copy_engine", "tile_stream"]

if NAME == "emulated":
    folder = ROOT / "build/emulated/python/bindings"
    spec = importlib.util.spec_from_file_location("trimtab._core", next(folder.glob("_core.*.so")))
    sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(core)

    from trimtab.torch import devices, grouped_gemm

    def grouped_mm(left, right, offs):
        """CUDA's kernel asserts this, where the CPU's loop clamps."""
        assert offs[-1] <= left.shape[0 if right.dim() == 3 else 1]
        return torch.nn.functional.grouped_mm(left, right, offs=offs)

    grouped_gemm.grouped_mm = grouped_mm
    devices.is_gpu = lambda device: True
    devices.stream = lambda device: 0
    devices.has_grouped_gemm = lambda device, dtype: True

# Uninitialised tensors then hold NaN, so a row or slot that nothing wrote cannot pass for a result.
torch.use_deterministic_algorithms(DEVICE == "cpu")
