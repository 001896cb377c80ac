"""Times one rank's layer, forward and backward, beside its six bare GEMMs and plain PyTorch."""

from functools import partial

import torch
from torch.nn.functional import grouped_mm, silu

from gpu_check import timing
from gpu_check.metric import Metric
from gpu_check.workload import TOP_K, count_parameters, make_expert_weights, make_normal
from trimtab.torch import Experts

RANK_COUNT = 1


def find_ends(ids, expert_count):
    experts = torch.arange(expert_count, device=ids.device)
    return torch.searchsorted(ids, experts, right=True, out_int32=True)


def run_plain_layer(x, ids, topk_weights, gate_up, down):
    sorted_ids, order = ids.flatten().sort(stable=True)
    ends = find_ends(sorted_ids, len(down))
    gate, up = grouped_mm(x[order // TOP_K], gate_up.mT, offs=ends).chunk(2, 1)
    outputs = grouped_mm(silu(gate) * up, down.mT, offs=ends)[order.argsort()]
    return (outputs.view(*ids.shape, -1) * topk_weights[..., None].to(x.dtype)).sum(1)


def make_bare_gemms(ids, gate_up, down):
    ends = find_ends(ids.flatten().sort().values, len(down))
    widths = down.shape[1], gate_up.shape[1], down.shape[2]
    rows, inner, activated = (make_normal(ids.numel(), width) for width in widths)
    operands = [(rows, gate_up.mT), (activated, down.mT), (rows, down), (inner, gate_up)]
    operands += [(rows.T, activated), (inner.T, rows)]

    def run_gemms():
        for pair in operands:
            grouped_mm(*pair, offs=ends)

    return run_gemms


def compute_relative_error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    errors = [(a.float() - e.float()).norm() / e.float().norm() for a, e in pairs]
    # Unlike Python's max, this propagates NaN.
    return float(torch.stack(errors).max())


def measure_kernels(case, run_step):
    """Yield the idle time, and the bandwidths of the passes around the GEMMs."""
    kernels, idle_ms = timing.profile_kernels(run_step)
    if not kernels:
        print("The profiler recorded no kernels, so idle times and bandwidths are left out.")
        return
    yield Metric(f"{case.name}: GPU idle in a step, under the profiler", idle_ms, "ms")
    row_count, model = case.token_count * TOP_K, case.model
    # Three permutes and two combines; three passes over the activation's output and six over its
    # two-part input.
    moved_bytes = {
        "row_kernel": 5 * 2 * (row_count + case.token_count) * model.hidden,
        "activation_kernel": 9 * 2 * row_count * model.ffn,
    }
    for kernel, byte_count in moved_bytes.items():
        milliseconds = sum(ms for name, ms in kernels.items() if kernel in name)
        yield Metric(f"{case.name}: {kernel}", byte_count / milliseconds / 1e6, "GB/s")
    other_ms = sum(
        ms
        for name, ms in kernels.items()
        if not any(part in name for part in (*moved_bytes, "cutlass", "gemm", "nvjet"))
    )
    yield Metric(f"{case.name}: all other kernels but the GEMMs", other_ms, "ms")


def measure_case(workload, case):
    weights = make_expert_weights(case.local_expert_count, case.model)
    popularity = workload.popularities[len(workload.popularities) // 2]
    ids = workload.sample_ids(popularity[: case.local_expert_count], case.token_count)
    x, grad_y = (make_normal(case.token_count, case.model.hidden) for _ in range(2))
    inputs = x.requires_grad_(), ids, torch.rand(ids.shape, device=x.device, requires_grad=True)
    layer = Experts.from_full(*weights)
    parameters = tuple(layer.parameters())

    def run_step(forward, *arguments):
        y = forward(*inputs, *arguments)
        return y.detach(), *torch.autograd.grad(y, (x, inputs[2], *parameters), grad_y)

    steps = {
        "six bare GEMMs": make_bare_gemms(ids, *weights),
        "plain PyTorch": partial(run_step, run_plain_layer, *parameters),
        "trimtab": partial(run_step, layer),
    }
    error = compute_relative_error(steps["trimtab"](), steps["plain PyTorch"]())
    assert error < 2e-2, f"{case.name}: the relative error against plain PyTorch is {error:.1e}"
    times = timing.measure_step_milliseconds(steps)
    for name, milliseconds in times.items():
        yield Metric(f"{case.name}: {name}", milliseconds, "ms")
    gemm_ms = times["six bare GEMMs"]
    operations = 6 * ids.numel() * count_parameters(case.model)
    yield Metric(f"{case.name}: rate of the bare GEMMs", operations / gemm_ms / 1e9, "TFLOP/s")
    yield Metric(
        f"{case.name}: speed relative to the bare GEMMs",
        gemm_ms / times["trimtab"],
        "%",
        at_least=case.min_share_of_gemms,
    )
    yield from measure_kernels(case, steps["trimtab"])


def measure(workload):
    for case in workload.layer_cases:
        yield from measure_case(workload, case)
