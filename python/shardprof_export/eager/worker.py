"""The Python side of a worker. worker/runtimes/eager has the other, which calls this one.

This process builds the model with no weights, and then becomes a worker by calling into its
library. Calls come back through one operator of PyTorch's dispatcher, which carries tensors either
way, so the library needs no particular Python.
"""

import contextlib
import ctypes
import gc
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from shardprof_export import archive, compiled, devices, environment, openmp, quiet
from shardprof_export.eager import kernels, recipe, templates
from shardprof_export.eager.stage import Program, Stage
from shardprof_export.errors import ExportError, describe, recording_warnings

if TYPE_CHECKING:
    from shardprof_export.eager.shares import Division

Tensors = Sequence[torch.Tensor]


def _record(path: str, name: str) -> Any:
    return json.loads(archive.read_record(path, name))


Meeting = tuple[int, str]
"""A rank's number, and the file through which the ranks of its stage find each other."""


class _Model:
    """The one model of this process. Its weights are empty until a shard puts its own in."""

    def __init__(self, layer_file: str, meeting: Meeting | None, *, is_trusted: bool) -> None:
        whole = _record(layer_file, recipe.MODEL_RECORD)
        self.program: Program
        self.program, self.set_training = recipe.rebuild(whole, is_trusted=is_trusted)
        self.set_training(False)
        self.weights = recipe.weights_of(self.program)
        self.division: Division | None = None
        if degree := whole.get("degree"):
            from shardprof_export.eager import ranks, shares  # noqa: PLC0415 (it takes a second)

            own = ranks.Rank(degree, *meeting) if meeting else ranks.LoneRank(degree)
            self.division = shares.Division(whole["recipe"]["name"], self.program.module, own)
            self.division.narrow()
        self.holders: dict[str, _Shard] = {}
        self._names_gpu = whole["recipe"].get("names_gpu", False)
        self._is_quantised = "quantizer" in whole["recipe"]
        self._device = torch.device("cpu")
        devices.AS_WRITTEN.set(not self._names_gpu)
        self.is_at_work = False
        """It is set between a shard's two cuts."""
        self._guards: dict[str, Any] = {}
        for name in self.weights:
            self._guard(name)

    def _guard(self, name: str) -> None:
        """With an empty weight, a module would give a wrong result in a wrong time."""
        path = name.rpartition(".")[0]
        module = self.program.modules.get(path)
        if module is None or not path or next(module.children(), None) is not None:
            return

        def refuse(*_: object) -> None:
            if self.is_at_work:
                raise ExportError(
                    f"the model calls {path} here, which it did not when it was cut, as its way "
                    "depends on its inputs' values; give real inputs with --inputs, or cut "
                    "elsewhere with --at"
                )

        if name not in self._guards:
            self._guards[name] = module.register_forward_pre_hook(refuse)

    def hand_to(self, holder: "_Shard", name: str, tensor: torch.Tensor) -> None:
        self.put(name, tensor)
        self.holders[name] = holder
        if name in self._guards:
            self._guards.pop(name).remove()

    def put(self, name: str, data: torch.Tensor) -> None:
        self.weights[name].data = data
        if self._is_quantised and name.endswith(".weight"):
            kernels.bind(self.program.modules[name.removesuffix(".weight")])

    def empty_out(self, name: str) -> None:
        weight = self.weights[name].requires_grad_(False)
        weight.grad = None
        value = int(name.startswith(recipe.PROMPT))  # A model may take zeros for padding.
        self.put(name, templates.hollow(weight.shape, weight.dtype, self._device, value))
        self.holders.pop(name, None)
        self._guard(name)

    def move_to(self, device: torch.device) -> None:
        if device == self._device:
            return
        self._device = device
        if self.division:
            self.division.ranks.device = device
        devices.AS_WRITTEN.set(device.type != "cpu" or not self._names_gpu)
        for name in self.weights.keys() - self.holders.keys():
            self.empty_out(name)
        for buffer in set(self.program.module.buffers()) - set(self.weights.values()):
            buffer.data = buffer.to(device)


class _Shard:
    """Its public methods are those that the library calls, each with tensors and then numbers."""

    def __init__(
        self, model: _Model, mark: Callable[[], object], tensors: Tensors, described: Any
    ) -> None:
        self._model, self._mark = model, mark
        self._weights = dict(zip(described["names"], tensors, strict=True))
        self._trained = described["trained"]
        self._layers = [
            _record(os.fsdecode(bytes(path)), recipe.LAYER_RECORD) for path in described["files"]
        ]
        self._stage = Stage(model.program, self._layers, mark)
        self._optimizer: torch.optim.Optimizer | None = None
        self._hooks = contextlib.ExitStack()

    def _install(self) -> None:
        """Another shard of this process may have had its own copies in the model."""
        model = self._model
        model.move_to(self._stage.device)
        for name, tensor in self._weights.items():
            if model.holders.get(name) is not self:
                model.hand_to(self, name, tensor)

    def release(self, _: Tensors) -> None:
        self._hooks.close()
        for name in self._weights:
            if self._model.holders.get(name) is self:
                self._model.empty_out(name)

    def move_to(self, _: Tensors, device: str) -> None:
        self._stage.device = torch.empty(0, device=device).device
        self._weights = {name: tensor.to(device) for name, tensor in self._weights.items()}
        self._model.holders = {k: v for k, v in self._model.holders.items() if v is not self}
        self._install()

    def tensors(self, _: Tensors) -> Tensors:
        return [one for name, one in self._weights.items() if not name.startswith(recipe.PROMPT)]

    def parameters(self, _: Tensors) -> Tensors:
        self._install()
        own = (self._model.weights[name] for name in self._weights)
        return [weight for weight in own if isinstance(weight, torch.nn.Parameter)]

    def mark_modules(self, _: Tensors, prefix: str) -> None:
        """An event whose name ends in a module's path precedes each run of its own operators."""
        running = [""]

        def note() -> None:
            with torch.profiler.record_function(prefix + running[-1]):
                pass

        def leave(*_: object) -> None:
            running.pop()
            note()

        for path, module in self._model.program.modules.items():

            def enter(*_: object, path: str = path) -> None:
                running.append(path)
                note()

            self._hooks.enter_context(module.register_forward_pre_hook(enter))
            self._hooks.enter_context(module.register_forward_hook(leave))

    def forward(self, given: Tensors) -> Tensors:
        self._install()
        return self._stage.forward(given)

    def start_training(self, _: Tensors) -> Tensors:
        weights = [self._model.weights[name] for name in self._trained]
        if any(weight.requires_grad for weight in weights):
            raise ExportError(
                "two stages of one host share a weight that is trained; choose another schedule"
            )
        self._install()
        self._model.set_training(True)
        return [weight.requires_grad_() for weight in weights]

    def forward_layer(self, given: Tensors, index: int) -> Tensors:
        stage = Stage(self._model.program, [self._layers[index]], self._mark)
        stage.device = self._stage.device
        return stage.forward(given)

    def step(self, tensors: Tensors, name: str, rate: float) -> None:
        """It is given each weight, and for AdamW its two moments after it."""
        if self._optimizer is None and name == "sgd":
            self._optimizer = torch.optim.SGD(tensors, lr=rate)
        elif self._optimizer is None:
            self._optimizer = torch.optim.AdamW(tensors[::3], lr=rate)
            for weight, mean, square in zip(*(tensors[i::3] for i in range(3)), strict=True):
                state = {"step": torch.tensor(0.0), "exp_avg": mean, "exp_avg_sq": square}
                self._optimizer.state[weight] = state
        self._optimizer.step()

    def prefill(self, given: Tensors, user: int) -> Tensors:
        self._install()
        return self._stage.prefill(given, user)

    def decode(self, given: Tensors, user: int, context: int) -> Tensors:
        self._install()
        return self._stage.decode(given, user, context)

    def tokens_in(self, prompt: Tensors) -> Tensors:
        return [torch.tensor(self._stage.tokens_in(prompt))]

    def start_of(self, prompt: Tensors, tokens: int) -> Tensors:
        return self._stage.start_of(prompt, tokens)

    def tokens_of(self, prompt: Tensors, batch: int, context: int, first: int) -> Tensors:
        return self._stage.tokens_of(prompt, batch, context, first)

    def hold(self, _: Tensors, batch: int, context: int) -> None:
        self._stage.hold(batch, context)

    def forget(self, _: Tensors) -> None:
        self._stage.caches.clear()

    def cache(self, _: Tensors) -> Tensors:
        return self._stage.caches.tensors()


class _Server:
    def __init__(
        self,
        layer_file: str,
        mark: Callable[[], object],
        meeting: Meeting | None = None,
        *,
        is_trusted: bool,
    ) -> None:
        self._tell_library = mark
        self._shards: dict[int, _Shard] = {}
        self._failure = ""
        try:
            with quiet.libraries(), recording_warnings(show=False):
                self._model = _Model(layer_file, meeting, is_trusted=is_trusted)
        except ExportError as error:
            self._failure = str(error) + environment.advice_for(error)
        except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
            self._failure = f"the model cannot be built here ({describe(error)})"

    def _mark(self) -> None:
        self._model.is_at_work = not self._model.is_at_work
        self._tell_library()

    def _shares_of(self, tensors: Tensors, names: Sequence[str]) -> list[torch.Tensor]:
        if not (division := self._model.division):
            return list(tensors)
        weights = map(self._model.weights.__getitem__, names)
        return [division.share_of(*pair) for pair in zip(weights, tensors, strict=True)]

    def call(self, request: str, tensors: Tensors) -> tuple[str, list[torch.Tensor]]:
        """Returns the cause of a failure, or else what the method gives."""
        method, number, *numbers = json.loads(request)
        if self._failure:
            return self._failure, []
        self._model.is_at_work = False
        try:
            if method == "set_up":
                openmp.unregister()
            elif method == "share":
                return "", self._shares_of(tensors, *numbers)
            elif method == "load":
                self._shards[number] = _Shard(self._model, self._mark, tensors, *numbers)
            else:
                shard = self._shards.pop(number) if method == "release" else self._shards[number]
                return "", list(getattr(shard, method)(tensors, *numbers) or ())
        except ExportError as error:
            return str(error), []
        except Exception as error:  # noqa: BLE001 (a model's code can raise anything)
            place = recipe.place_of(error, self._model.program.module)
            return f"the model's code fails{place} ({describe(error)})", []
        return "", []


def serve(library: Path, layer_file: str, meeting: Meeting | None, *, is_trusted: bool) -> NoReturn:
    os.dup2(2, 1)  # What a model prints must not mix with results.
    worker = ctypes.CDLL(str(library))
    worker.shardprof_torch_version.restype = ctypes.c_char_p
    wanted = worker.shardprof_torch_version().decode()
    if wanted.split(".")[:2] != torch.__version__.split(".")[:2]:
        sys.exit(
            f"shardprof was built for PyTorch {wanted}, but {sys.executable} has "
            f"{torch.__version__}"
        )
    # A process that has started threads cannot fork.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    environment.add_packages()
    with compiled.never_compiling(), quiet.libraries():
        server = _Server(layer_file, worker.shardprof_mark, meeting, is_trusted=is_trusted)
        torch.set_num_threads(threads)
        operators: Any = torch.library.Library("shardprof", "FRAGMENT")
        operators.define("python(str request, Tensor[] tensors) -> (str, Tensor[])")
        operators.impl("python", server.call, "CompositeImplicitAutograd")
        # The collector would otherwise write to every object, and each fork would copy them all.
        gc.collect()
        gc.freeze()
        os._exit(worker.shardprof_serve())
