"""Taking a profile, and reading one."""

import html
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from shardprof._program import UsageError, flag_words, run

if TYPE_CHECKING:
    import pandas
    import torch

Examples: TypeAlias = "torch.Tensor | Sequence[torch.Tensor] | Mapping[str, torch.Tensor]"


class Row(dict[str, Any]):
    """The measurements of a layer or a range, by key or as attributes. See docs/formats.md."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


class Results:
    """A results file, as it was when it was read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.data: dict[str, Any] = json.loads(run("show", self.path, "--format=json"))
        """All of the file."""
        self.rows = [Row(row) for row in self.data["profile_data"]]
        """One for each layer that has been measured."""
        self.ranges = [Row(row) for row in self.data["ranges"]]

    def to_dataframe(self) -> "pandas.DataFrame":
        """The rows, with nested keys such as `timing.p90` as columns. It needs pandas."""
        import pandas  # noqa: PLC0415

        return pandas.json_normalize([dict(row) for row in self.rows], max_level=1)

    def html(self) -> str:
        """The page that `show --html` writes."""
        with tempfile.TemporaryDirectory() as folder:
            page = Path(folder, "report.html")
            run("show", self.path, f"--html={page}", quietly=True)
            return page.read_text("utf-8")

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles from the notebook's.
        style = "width: 100%; height: 40em; border: 0"
        return f'<iframe style="{style}" srcdoc="{html.escape(self.html())}"></iframe>'

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return run("show", self.path)

    def __repr__(self) -> str:
        return f"shardprof.load({str(self.path)!r})"


def load(path: str | os.PathLike[str]) -> Results:
    """Reads a results file."""
    return Results(path)


def profile(
    model: "torch.nn.Module | str | os.PathLike[str] | None" = None,
    example_inputs: "Examples | None" = None,
    **flags: object,
) -> Results:
    """Measures a module, or a model by any name that `-m` takes.

    `example_inputs` are the arguments of `forward`, each with the batch first, in order or by name.
    A decoder that is given `prompt` needs none.
    Without `results_yml`, the results go to a new temporary folder.
    """
    if isinstance(flags.get("batch_size"), list | tuple):
        raise UsageError("each batch size has results of its own; call profile once for each")
    if isinstance(model, str | os.PathLike):
        flags = {"model_name": os.fspath(model), **flags}
        model = None
    if model is not None or example_inputs is not None:
        from shardprof import _live  # noqa: PLC0415 (it imports torch, which takes seconds)

        flags = _live.flags_for(model, example_inputs, flags)
    chosen = flags.pop("results_yml", None)
    path = Path(str(chosen or Path(tempfile.mkdtemp(prefix="shardprof-"), "results.yml")))
    try:
        run("profile", f"--results-yml={path}", *flag_words(flags))
    except KeyboardInterrupt:
        if not chosen and path.exists():
            print(f"To resume, add results_yml={str(path)!r}.", file=sys.stderr)
        raise
    finally:
        if not chosen and not any(path.parent.iterdir()):
            path.parent.rmdir()
    return Results(path)
