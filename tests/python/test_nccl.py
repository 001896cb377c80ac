"""The paths that need NCCL. Two ranks share a GPU, over loopback, unless each can have its own."""

import pytest
import torch

from harness import on_ranks
from test_experts import two_layers_in_flight
from test_graphs import whole_layer
from test_modes import every_mode_trains

pytestmark = pytest.mark.real_gpu


@pytest.mark.parametrize("mover_name", ["tile_stream", "copy_engine", "distributed"])
def test_layer_matches_a_single_process(mover_name):
    options = {"mover": mover_name, "sms": 2, "dtype": torch.bfloat16}
    on_ranks(2, two_layers_in_flight, 8, options, needs_nccl=True)


def test_every_policy_trains():
    on_ranks(2, every_mode_trains, 5, 2, 5, 2, needs_nccl=True)


def test_layer_replays_in_a_cuda_graph():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch's grouped GEMM waits for the host on this GPU")
    on_ranks(2, whole_layer, needs_nccl=True)
