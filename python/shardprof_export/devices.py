"""Lets a model that names a GPU be exported on the CPU. A worker moves it to its own device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch


def _on_cpu(device: object) -> object:
    names_gpu = isinstance(device, str | torch.device) and str(device).startswith(
        ("cuda", "mps", "xpu")
    )
    # Not its name, which would read as a move that the author wrote.
    return torch.device("cpu") if names_gpu or type(device) is int else device


class CpuForGpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(torch.device("cpu"))
        if func is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        return func(*args, **kwargs)


def loading_on_cpu() -> AbstractContextManager[object]:
    """For a checkpoint that was saved on a GPU, or whose `map_location` names one."""
    return mock.patch.object(torch.serialization, "default_restore_location", lambda data, _: data)


def script_names_gpu(script: torch.jit.ScriptModule) -> bool:
    """Python cannot run such code on the CPU, but a worker can."""
    graph: Any = script.inlined_graph
    values = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    for node in graph.findAllNodes("prim::GetAttr"):
        if node.output().type().kind() == "DeviceObjType":
            values += [getattr(module, node.s("name"), None) for module in script.modules()]
    return bool(graph.findAllNodes("aten::cuda")) or any(
        isinstance(value, str | torch.device) and _on_cpu(value) is not value for value in values
    )
