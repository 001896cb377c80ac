"""Runs a function on every rank: ranks that it starts, or the ones that torchrun started."""

import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from trimtab import PeerError


def _end_with_launcher(folder: Path) -> None:
    """Ranks are children of the fork server, so they would outlive a launcher that is killed."""
    if launcher := multiprocessing.parent_process():
        launcher.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


@dataclass(frozen=True)
class Cluster:
    ranks: int
    ranks_here: int
    on_gpus: bool
    timeout: timedelta = timedelta(minutes=2)

    @staticmethod
    def find(ranks: int | None, default_ranks: int | None = None) -> "Cluster":
        """Ranks are GPUs if this machine has one for each, and CPU processes otherwise."""
        ranks_here = ranks = ranks or (None if dist.is_torchelastic_launched() else default_ranks)
        if dist.is_torchelastic_launched():
            started, ranks_here = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
            if ranks not in (None, started):
                raise ValueError(f"--ranks is {ranks}, but torchrun started {started}")
            ranks = started
        if ranks is None or ranks_here is None:
            raise ValueError("give --ranks, or run under torchrun")
        return Cluster(ranks, ranks_here, torch.cuda.device_count() >= ranks_here)

    @property
    def cores(self) -> int:
        return len(os.sched_getaffinity(0))

    @property
    def shares_cores(self) -> bool:
        return not self.on_gpus and self.ranks_here > self.cores

    @property
    def device(self) -> torch.device:
        return (
            torch.device("cuda", torch.cuda.current_device())
            if self.on_gpus
            else torch.device("cpu")
        )

    def describe(self) -> str:
        return f"{self.ranks} {'GPU' if self.on_gpus else 'CPU'} rank{'s' * (self.ranks > 1)}"

    def now(self) -> float:
        """Seconds, once all ranks have finished their work so far."""
        if self.on_gpus:
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter()

    def run(self, function: Callable[[], None]) -> None:
        if dist.is_torchelastic_launched():
            self._run_rank(int(os.environ["LOCAL_RANK"]), function, None)
            return
        # Ranks fork from one server, so PyTorch is imported once.
        multiprocessing.set_forkserver_preload(["trimtab.torch"])
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store")
            try:
                start_processes(
                    self._run_rank,
                    (function, store),
                    self.ranks,
                    daemon=True,
                    start_method="forkserver",
                )
            except ProcessException as error:
                raise PeerError(f"rank {error.error_index} failed: {error}") from None

    def _run_rank(self, local_rank: int, function: Callable[[], None], store: Path | None) -> None:
        torch.set_num_threads(max(self.cores // self.ranks_here, 1))
        if self.on_gpus:
            torch.cuda.set_device(local_rank % torch.cuda.device_count())
        if store:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            threading.Thread(target=_end_with_launcher, args=[store.parent], daemon=True).start()
        dist.init_process_group(
            "nccl" if self.on_gpus else "gloo",
            store.as_uri() if store else None,
            self.timeout,
            self.ranks,
            local_rank if store else int(os.environ["RANK"]),
            device_id=self.device if self.on_gpus else None,
        )
        function()
        dist.barrier()
        # Gloo's workers need the GIL to drop their tensors, and teardown holds it.
        time.sleep(0.1)
        dist.destroy_process_group()
