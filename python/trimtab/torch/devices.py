"""Every question that trimtab asks of torch.cuda."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from trimtab import _core


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def check(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"weights are on {device}, expected a CPU or a CUDA device")
    if device.type == "cuda" and not hasattr(_core, "CudaRoutes"):
        raise ValueError(
            f"weights are on {device}, but trimtab was built without CUDA; "
            "reinstall it with nvcc 12.8 or newer"
        )
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        raise ValueError(
            f"weights are on {device}; call torch.cuda.set_device({device.index}) first"
        )


def preset(device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu"
    major = torch.cuda.get_device_capability(device)[0]
    return "a100" if major < 9 else "h100" if major == 9 else "b200"


def stream(device: torch.device) -> int:
    handle: int = torch.cuda.current_stream(device).cuda_stream
    return handle


class StreamChain:
    """Gives the current stream, ordered after the one that it gave before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: torch.cuda.Stream | None = None

    def __call__(self) -> int:
        handle = stream(self._device)
        if self._device.type == "cuda" and (self._last is None or self._last.cuda_stream != handle):
            current = torch.cuda.current_stream(self._device)
            # A capture starts from an idle GPU, and may wait for nothing outside it.
            if self._last is not None and not is_capturing(self._device):
                current.wait_stream(self._last)
            self._last = current
        return handle


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class RandomState:
    """The present state of a device's default generator. A CUDA graph capture cannot read it."""

    def __init__(self, device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self._generator = (
            torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        )
        self._state = None if is_capturing(device) else self._generator.get_state()

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Draw from that state within the block, and leave the generator as it was."""
        if self._state is None:
            yield
            return
        current = self._generator.get_state()
        self._generator.set_state(self._state)
        try:
            yield
        finally:
            self._generator.set_state(current)


def pin(memory: torch.Tensor, device: torch.device, owner: object) -> None:
    """Lets a GPU copy from `memory` asynchronously, for as long as `owner` lives."""
    if device.type == "cuda":
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        weakref.finalize(
            owner, lambda: runtime.cudaHostUnregister(memory.data_ptr())
        ).atexit = False


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def has_grouped_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere PyTorch's grouped_mm is a loop that first brings the offsets to the host."""
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


def profiler_ranges(device: torch.device, name: str) -> list[AbstractContextManager[object]]:
    return [torch.cuda.nvtx.range(f"trimtab {name}")] if device.type == "cuda" else []


def now(device: torch.device, *, timed: bool = True) -> torch.Event | None:
    """Marks the present point of a GPU's stream."""
    if device.type != "cuda":
        return None
    event = torch.Event(device, enable_timing=timed)
    event.record()
    return event


def in_backward() -> bool:
    """A forward pass that runs then is a recomputation."""
    return torch._C._current_graph_task_id() != -1
