"""Has the worker choose a model's cuts, by the rules that it has for TorchScript.

worker/runtimes/cuts/outline.hpp explains an outline.
"""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardprof_export.errors import ExportError
from shardprof_export.model import Model

Entry = dict[str, Any]

_PRODUCTS = {
    *("addmm", "baddbmm", "bilinear", "bmm", "conv", "einsum", "grouped_mm", "gru", "gru_cell"),
    *("lstm", "lstm_cell", "matmul", "mm", "rnn_relu", "rnn_tanh", "tensordot", "mkldnn_rnn_layer"),
}


def operator_named(name: str) -> str:
    """As an outline has it."""
    name = name.strip("_")
    if name.startswith("conv") and not name.startswith("convert"):
        return "conv"
    if name.startswith("scaled_dot_product"):
        return "scaled_dot_product_attention"
    return "to" if name == "to_copy" else name


def is_product(operator: str) -> bool:
    return operator in _PRODUCTS or operator.startswith("linear") or operator.endswith("attention")


@dataclass(frozen=True)
class Cutting:
    worker: str
    at: Sequence[str] = ()
    granularity: str = ""

    def ask(self, question: Entry) -> Entry:
        command = [self.worker, "--cuts"]
        done = subprocess.run(
            command, input=json.dumps(question), capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise ExportError(done.stderr.strip().removeprefix("shardprof-worker: "))
        answer: Entry = json.loads(done.stdout)
        return answer

    def layers_of(self, outline: Entry, model: Model) -> Entry:
        """Has `warnings`, and `layers` with the first step of each as `begin`."""
        at = self.at if self.at or self.granularity else model.cuts or ()
        return self.ask({"outline": outline, "at": list(at), "granularity": self.granularity})
