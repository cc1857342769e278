"""What the ranks of tensor parallelism do together. A profile runs one rank by itself."""

import contextlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

ALL_REDUCE, ALL_GATHER = "all_reduce", "all_gather"


class LoneRank:
    """The first of so many, with no others. Its tensors have the right shapes, but not values."""

    rank = 0
    device = torch.device("cpu")

    def __init__(self, degree: int) -> None:
        self.degree = degree

    def add_up(self, partial: torch.Tensor) -> torch.Tensor:
        return partial

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        """Joins the ranks' pieces along the last dimension."""
        return torch.cat([piece] * self.degree, -1)

    def holds(self, owners: torch.Tensor) -> torch.Tensor:
        """Which of those tokens it embeds. Were any left as zeros, all would go to one expert."""
        return owners >= 0


def _keep_gloo_from_preempting() -> None:
    """Its loop spins for a whole time slice if it displaces the thread whose lock it needs."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if b"gloo" in (task / "comm").read_bytes():
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


class Rank(LoneRank):
    """One of a host's ranks, which find each other through the file `meeting`."""

    def __init__(self, degree: int, rank: int, meeting: str) -> None:
        super().__init__(degree)
        self.rank, self._meeting = rank, meeting

    @cached_property
    def mesh(self) -> Any:
        """The first use waits for all the ranks."""
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)
        distributed.init_process_group(
            distributed.get_default_backend_for_device(self.device),
            store=distributed.FileStore(self._meeting, self.degree),  # type: ignore[attr-defined]
            rank=self.rank,
            world_size=self.degree,
        )
        mesh = init_device_mesh(self.device.type, (self.degree,))
        _keep_gloo_from_preempting()
        return mesh

    def add_up(self, partial: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(partial, self.mesh, [Partial()]).full_tensor()

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(piece, self.mesh, [Shard(piece.dim() - 1)]).full_tensor()

    def holds(self, owners: torch.Tensor) -> torch.Tensor:
        return owners == self.rank
