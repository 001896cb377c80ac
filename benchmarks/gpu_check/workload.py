"""The sizes and the routing that the benchmarks use."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import target
from trimtab.costs import MODELS, Model
from trimtab.traces import TokenTrace, read_trace

TOP_K = 8
CASE_COUNT = 8


def make_normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=target.DEVICE)


def count_parameters(model):
    return 3 * model.hidden * model.ffn


def make_expert_weights(expert_count, model):
    return [
        make_normal(expert_count, 2 * model.ffn, model.hidden) / model.hidden**0.5,
        make_normal(expert_count, model.hidden, model.ffn) / model.ffn**0.5,
    ]


@dataclass(frozen=True)
class LayerCase:
    name: str
    model: Model
    local_expert_count: int
    token_count: int
    min_share_of_gemms: float | None = None


@dataclass(frozen=True)
class Workload:
    """`trace` holds top-k ids or totals. Without one, expert popularity is log-normal."""

    trace: Path | None = None
    rank_count: int = 64
    token_count: int = 8192
    large_model: Model = MODELS["qwen3-235b"]
    small_model: Model = MODELS["qwen3-30b"]
    large_transfer_values: int = 256 << 20  # far more than the L2 cache holds
    sm_counts: tuple[int, ...] = (16, 32, 64, 128)
    layer_cases: list[LayerCase] = field(
        default_factory=lambda: [
            LayerCase("Qwen3-235B", MODELS["qwen3-235b"], 4, 8192, 0.85),
            LayerCase("Qwen3-30B", MODELS["qwen3-30b"], 16, 8192, 0.75),
            LayerCase("DeepSeek-V3", MODELS["deepseek-v3"], 8, 4096),
            LayerCase("Qwen3-30B, 64 tokens", MODELS["qwen3-30b"], 16, 64),
        ]
    )

    @cached_property
    def recording(self):
        return self.trace and read_trace(self.trace)

    @cached_property
    def popularities(self):
        """[cases, experts]: the experts' shares of the routes in evenly spaced layers."""
        if (recording := self.recording) is None:
            totals = np.random.default_rng(0).lognormal(0, 0.8, (CASE_COUNT, 256))
        else:
            if isinstance(recording, TokenTrace):
                recording = recording.counted(1, len(recording.ids))
            totals = sum(chunk.sum((0, 2)) for chunk in recording.chunks())
        totals = totals[np.linspace(0, len(totals) - 1, min(len(totals), CASE_COUNT)).astype(int)]
        return totals / totals.sum(1, keepdims=True)

    def sample_load(self, popularity, rank_count):
        random = np.random.default_rng(0)
        return random.multinomial(self.token_count * TOP_K, popularity, rank_count)

    def sample_ids(self, popularity, token_count, seed=0):
        random, shares = np.random.default_rng(seed), popularity / popularity.sum()
        ids = random.choice(len(shares), (token_count, TOP_K), p=shares)
        return torch.tensor(ids, device=target.DEVICE)
