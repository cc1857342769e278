"""A PipelineModule of DeepSpeed that takes its stages from a plan.

    parts = json.loads(plan.format("deepspeed"))
    module = PlannedModule(layers, parts, loss_fn=loss_fn)

`layers` has one module for each layer that was profiled.
"""

from collections.abc import Sequence
from typing import Any

from deepspeed.pipe import PipelineModule


class PlannedModule(PipelineModule):  # type: ignore[misc]
    """DeepSpeed itself has no argument for the boundaries."""

    def __init__(self, layers: Sequence[Any], parts: list[int], **options: Any) -> None:
        if parts[-1] != len(layers):
            raise ValueError(f"the plan is for {parts[-1]} layers, not {len(layers)}")
        self._planned = parts
        super().__init__(layers, num_stages=len(parts) - 1, **options)

    def _partition_layers(self, method: str = "") -> None:  # noqa: ARG002
        self.parts = self._planned
        stage = self._topo.get_coord(self.global_rank).pipe
        self._set_bounds(start=self.parts[stage], stop=self.parts[stage + 1])
