"""Describes Python values as JSON, with sizes that follow the pass, and builds them again.

A *template* is such a description. Those of one value in several passes are fitted into one, in
which a number that varies has become a formula.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardprof_export.archive import dtype_named

Template = Any
Path = tuple[str | int, ...]


class Point(NamedTuple):
    """The sizes of a pass. The context includes its tokens."""

    batch: int
    tokens: int = 0
    context: int = 0
    prompt: int = 0

    @classmethod
    def of_prompt(cls, tokens: int) -> "Point":
        return cls(1, tokens, tokens, tokens)


_TERMS: Mapping[str, Callable[[Point], int]] = {
    "batch": lambda at: at.batch,
    "tokens": lambda at: at.tokens,
    "context": lambda at: at.context,
    "prompt": lambda at: at.prompt,
    "answer": lambda at: at.context - at.prompt,
    "batch*context": lambda at: at.batch * at.context,
}


class IndescribableError(Exception):
    """The value is of a kind that has no template, or its templates follow no formula."""


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> Any:
    """It imports nothing, so a file cannot make it run code that the model has not loaded."""
    module, _, path = name.partition(":")
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = getattr(found, part)
    return found


def parts_of(value: object) -> Iterator[tuple[str | int, Any]]:
    """The items of a container, or the attributes of an object that only holds data."""
    if isinstance(value, Mapping):
        yield from ((key, item) for key, item in value.items() if isinstance(key, str | int))
    elif isinstance(value, tuple | list):
        yield from enumerate(value)
    elif not callable(value) and not isinstance(value, torch.Tensor | type(sys)):
        yield from getattr(value, "__dict__", {}).items()


def tensors_in(value: object, path: Path = (), depth: int = 6) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth > 0:
        for key, item in parts_of(value):
            yield from tensors_in(item, (*path, key), depth - 1)


def value_at(value: Any, path: Sequence[Any]) -> Any:
    for key in path:
        value = value[key] if isinstance(value, Mapping | tuple | list) else vars(value)[key]
    return value


def put(root: Any, path: Sequence[Any], value: object) -> None:
    holder, key = value_at(root, path[:-1]), path[-1]
    if isinstance(holder, tuple):
        put(root, path[:-1], tuple(value if n == key else one for n, one in enumerate(holder)))
    else:
        (holder if isinstance(holder, dict | list) else vars(holder))[key] = value


def describe(value: object, known: Mapping[int, str | int], depth: int = 8) -> Template:
    """`known` names, by their ids, the objects that `build` will be given."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if id(value) in known:
        return {"known": known[id(value)]}
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "shape": list(value.shape)}
    if isinstance(value, torch.dtype | torch.device):
        return {"type": str(value)} if isinstance(value, torch.dtype) else {"known": "device"}
    if isinstance(value, type):
        return {"class": name_of(value)}
    is_data = isinstance(value, Mapping | tuple | list) or hasattr(value, "__dict__")
    if depth == 0 or callable(value) or not is_data or "<locals>" in name_of(type(value)):
        raise IndescribableError(f"it holds a {type(value).__name__}")
    parts = [[key, describe(item, known, depth - 1)] for key, item in parts_of(value)]
    factory = value.default_factory if isinstance(value, defaultdict) else None
    default = {"default": describe(factory, known)} if factory else {}
    return {"class": name_of(type(value)), "parts": parts, **default}


def _formula(sizes: Sequence[int], points: Sequence[Point]) -> Template:
    for term, of in _TERMS.items():
        values = list(map(of, points))
        low, high = values.index(min(values)), values.index(max(values))
        if values[high] == values[low]:
            continue
        times = (sizes[high] - sizes[low]) // (values[high] - values[low])
        for factor, most in ((times, None), (1, max(sizes))):
            plus = sizes[low] - factor * values[low]
            formula = {"of": term, "times": factor, "plus": plus, "most": most}
            has_seen_limit = most is None or sizes.count(most) > 1
            if has_seen_limit and [size_at(formula, at) for at in points] == list(sizes):
                return formula
    raise IndescribableError(f"a size of it goes {sorted(set(sizes))}, which is no straight line")


def fit(templates: Sequence[Template], points: Sequence[Point], *, exact: bool) -> Template:
    """Unless it must be `exact`, what follows no formula stays as it is in the last."""
    last = templates[-1]
    if all(one == last for one in templates):
        return last
    try:
        if all(type(one) is int for one in templates):
            return _formula(templates, points)
        if all(isinstance(one, list) and len(one) == len(last) for one in templates):
            return [fit(items, points, exact=exact) for items in zip(*templates, strict=True)]
        if isinstance(last, dict) and all(
            isinstance(one, dict) and one.keys() == last.keys() for one in templates
        ):
            return {key: fit([one[key] for one in templates], points, exact=exact) for key in last}
        raise IndescribableError("its form changes from pass to pass")
    except (IndescribableError, TypeError) as error:
        if exact:
            raise IndescribableError(str(error)) from error
        return last


def size_at(size: Template, at: Point) -> int:
    if isinstance(size, int):
        return size
    value: int = max(size["times"] * _TERMS[size["of"]](at) + size["plus"], 0)
    return value if size["most"] is None else min(value, size["most"])


def shape_at(template: Template, at: Point) -> tuple[int, ...]:
    return tuple(size_at(size, at) for size in template["shape"])


def template_at(template: Template, path: Sequence[str | int]) -> Template:
    for key in path:
        template = dict(template["parts"])[key]
    return template


MakeTensor = Callable[[Path, tuple[int, ...], torch.dtype], torch.Tensor]


def build(
    template: Template, at: Point, make: MakeTensor, known: Mapping[Any, object], path: Path = ()
) -> Any:
    if not isinstance(template, dict):
        return template
    if "shape" in template:
        return make(path, shape_at(template, at), dtype_named(template["dtype"]))
    if "known" in template:
        return known[template["known"]]
    if "class" not in template:
        return size_at(template, at) if "of" in template else dtype_named(template["type"])
    kind = _class_named(template["class"])
    if "parts" not in template:
        return kind
    parts = {key: build(item, at, make, known, (*path, key)) for key, item in template["parts"]}
    if kind is defaultdict:
        return defaultdict(build(template.get("default"), at, make, known), parts)
    return _made_of(kind, parts)


def _made_of(kind: Any, parts: dict[Any, Any]) -> object:
    if issubclass(kind, tuple | list):
        return kind(*parts.values()) if hasattr(kind, "_fields") else kind(parts.values())
    if issubclass(kind, Mapping):
        return kind(**parts) if hasattr(kind, "__dataclass_fields__") else kind(parts)
    made = object.__new__(kind)
    vars(made).update(parts)
    return made


def hollow(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, value: int = 0
) -> torch.Tensor:
    """A tensor of any size that takes the memory of one element."""
    return torch.full((), value, dtype=dtype, device=device).expand(tuple(shape))
