"""Slots, shared by all layers of one group and expert shape."""

import itertools
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from trimtab import _core
from trimtab.torch import devices, gpu_memory, shared_memory
from trimtab.torch.gpu_movers import CopyEngineMover, TileStreamMover
from trimtab.torch.group import Group
from trimtab.torch.host_pool import HostPoolMover
from trimtab.torch.message_movers import DistributedMover, ShardMover
from trimtab.torch.movers import Mover, SharedMemoryMover, Wait
from trimtab.torch.shape import Setup

MOVERS: dict[str, Callable[[Group, Setup], Mover]] = {
    "shared_memory": SharedMemoryMover,
    "copy_engine": CopyEngineMover,
    "tile_stream": TileStreamMover,
    "distributed": DistributedMover,
    "shards": ShardMover,
    "host_pool": HostPoolMover,
}


class Pool:
    def __init__(self, group: Group, setup: Setup) -> None:
        self.setup, self.mover = setup, MOVERS[setup.mover](group, setup)
        #: For two-phase dispatch, by the width and dtype of a row.
        self.staging: dict[tuple[int, torch.dtype], Pool] = {}
        self.steps = itertools.count()
        self.tenant: int | None = None  # the step whose copies the slots hold
        #: [ranks, spare slots]: what they hold, while a schedule lets copies be kept.
        self.held: NDArray[np.int32] | None = None
        self.wait_for_weights: Wait = lambda: None
        self.wait_for_gradients: Wait = lambda: None


class Registry:
    """What the layers of one process group have in common. Its methods are collective."""

    def __init__(self, group: Group) -> None:
        self.layers = itertools.count()
        self.private_banks = itertools.count(2)
        self._cpu_hosts = shared_memory.find_hosts(group)
        self._gpu_hosts: list[int] | None = None
        self._pools: WeakValueDictionary[Setup, Pool] = WeakValueDictionary()
        # GPU windows are never freed, so they had better be used again.
        self._gpu_pools: list[Pool] = []

    @staticmethod
    def of(group: Group) -> "Registry":
        if group.handle not in _REGISTRIES:
            _REGISTRIES[group.handle] = Registry(group)
        return _REGISTRIES[group.handle]

    def hosts(self, group: Group, device: torch.device) -> NDArray[np.int64]:
        """A number for each rank, equal for those that share `device`'s kind of memory."""
        if not devices.is_gpu(device):
            return np.array(self._cpu_hosts)
        self._gpu_hosts = self._gpu_hosts or gpu_memory.find_hosts(group, self._cpu_hosts, device)
        return np.array(self._gpu_hosts)

    def pool(self, group: Group, setup: Setup) -> Pool:
        pool = self._pools.get(setup)
        # Garbage collection may have taken it on some ranks only.
        if not all(group.gather(pool is not None)) or pool is None:
            with torch.inference_mode(False):
                pool = self._pools[setup] = Pool(group, setup)
            if setup.mover in ("copy_engine", "tile_stream"):
                self._gpu_pools.append(pool)
        return pool


_REGISTRIES: WeakKeyDictionary[object, Registry] = WeakKeyDictionary()


def detect_domain_size(hosts: NDArray[np.int64]) -> int:
    """The longest runs of ranks that share memory; all ranks, if no runs do."""
    size = int(np.gcd.reduce(np.flatnonzero(np.diff(hosts)) + 1))
    return size if size > 1 else len(hosts)


def choose_mover(
    name: str | None,
    hosts: NDArray[np.int64],
    topology: _core.Topology,
    device: torch.device,
    plans_on_device: bool,
) -> str:
    firsts = np.arange(topology.ranks) // topology.domain_size * topology.domain_size
    names = ["tile_stream", "copy_engine"] if devices.is_gpu(device) else ["shared_memory"]
    names = [*names, "distributed"] if (hosts == hosts[firsts]).all() else ["distributed"]
    if name not in (None, *names):
        raise ValueError(f"mover is {name!r}, but these ranks and weights allow only {names}")
    return name or next(name for name in names if plans_on_device or name != "tile_stream")
