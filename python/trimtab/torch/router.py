"""A layer's homes and history, and the kind of routes that its mover takes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trimtab import _core
from trimtab.torch import devices
from trimtab.torch.arrays import view
from trimtab.torch.routes import CpuRoutes, DeviceDrivenRoutes, GpuRoutes, Routes

HISTORY_STEPS = 512


class Router:
    """For plans made on the host."""

    def __init__(self, planner: _core.Planner, rank: int, device: torch.device) -> None:
        self.planner, self._rank, self._device = planner, rank, device
        with torch.inference_mode(False):
            self._ring = torch.zeros(
                1 + HISTORY_STEPS * planner.topology.experts, dtype=torch.int32, device="cpu"
            )

    def __call__(self, ids: Tensor, planner: _core.Planner | None = None) -> Routes:
        """With a `planner`, the routes are planned by it, on the host."""
        return (GpuRoutes if devices.is_gpu(self._device) else CpuRoutes)(
            planner or self.planner, self._rank, ids
        )

    def remember(self, routes: Routes) -> None:
        _core.remember(routes.plan, view(self._ring))

    def history(self) -> NDArray[np.int32]:
        """[steps, experts]: the routes of the latest calls that had any, oldest first."""
        ring = self._ring.cpu().numpy()
        rows = np.roll(ring[1:].reshape(HISTORY_STEPS, -1), -ring[0], axis=0)
        steps: NDArray[np.int32] = rows[rows.any(axis=1)]
        return steps

    def adopt(self, planner: _core.Planner) -> None:
        self.planner = planner


class DeviceRouter(Router):
    """For plans made by a kernel, which also keeps the history."""

    def __init__(
        self,
        planner: _core.Planner,
        rank: int,
        device: torch.device,
        mover: "_core.TileStreamMover",
    ) -> None:
        super().__init__(planner, rank, device)
        #: The mover whose alarm the kernels raise.
        self.mover = mover
        with torch.inference_mode(False):
            self._ring = self._ring.to(device)
            self._home_words = torch.tensor(planner.home_words, device=device)

    def __call__(self, ids: Tensor, planner: _core.Planner | None = None) -> Routes:
        if planner is not None:
            return super().__call__(ids, planner)
        return DeviceDrivenRoutes(
            self.planner, self._rank, ids, self._home_words, self._ring, self.mover
        )

    def remember(self, routes: Routes) -> None:
        if not routes.is_in_history:
            GpuRoutes(self.planner, self._rank, self._ring[:0]).remember(routes.plan, self._ring)

    def adopt(self, planner: _core.Planner) -> None:
        super().adopt(planner)
        # In place, so that captured graphs follow.
        self._home_words.copy_(torch.tensor(planner.home_words))
