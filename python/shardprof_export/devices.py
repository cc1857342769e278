"""Lets a model that names a GPU be exported on the CPU. A worker moves it to its own device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch

from shardprof_export.model import Model

AS_WRITTEN = ContextVar("AS_WRITTEN", default=False)
"""While it is set, the user's code runs on the devices that it names, and at its full speed."""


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


def running_on_cpu() -> AbstractContextManager[object]:
    return nullcontext() if AS_WRITTEN.get() else CpuForGpu()


def is_named_by(model: Model) -> bool:
    """Whether it runs here only because the CPU takes the place of a GPU."""
    token = AS_WRITTEN.set(True)
    try:
        with torch.no_grad(), model.weights.computing():
            if model.inputs:
                model.run(*model.examples(model.batch_size or 2))
    except Exception:  # noqa: BLE001 (a model's code can raise anything)
        return True
    finally:
        AS_WRITTEN.reset(token)
    return False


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
