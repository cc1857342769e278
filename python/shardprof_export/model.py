"""What every source of models hands to the tracer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

SEED = 0


@dataclass(frozen=True)
class Input:
    """One argument of the model's `forward`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    """Without the batch dimension."""
    limit: int | None = None
    """For integers: the valid values are [0, limit)."""

    def example(self, batch_size: int, generator: torch.Generator) -> torch.Tensor:
        """A batch of valid random values."""
        size = (batch_size, *self.shape)
        if self.limit is None:
            return torch.randn(size, dtype=self.dtype, generator=generator)
        return torch.randint(self.limit, size, dtype=self.dtype, generator=generator)

    def metadata(self) -> dict[str, object]:
        """This input's entry in `shardprof.json`."""
        limit = {} if self.limit is None else {"limit": self.limit}
        return {"name": self.name, "dtype": str(self.dtype), "shape": list(self.shape), **limit}


@dataclass(frozen=True)
class Model:
    """A module, how to call it and where to cut it."""

    name: str
    module: torch.nn.Module
    inputs: tuple[Input, ...]
    run: Callable[..., torch.Tensor]
    """Calls `module.forward`, given one tensor for each of `inputs`."""
    cuts: tuple[str, ...]
    """The modules before whose call the splitter cuts, in order."""

    def metadata(self) -> dict[str, object]:
        """The content of `shardprof.json`."""
        return {
            "name": self.name,
            "inputs": [item.metadata() for item in self.inputs],
            "cuts": list(self.cuts),
        }
