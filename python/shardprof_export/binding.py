"""Works out which argument of an unknown model each input goes to."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter

import torch

from shardprof_export.options import Shape

Parameters = dict[str, Parameter]
_ANY_NUMBER = {"inputs": Parameter("inputs", Parameter.VAR_POSITIONAL)}


@dataclass(frozen=True)
class Binding:
    """One way to call a model."""

    shapes: tuple[Shape, ...]
    """Each has a name."""
    call: Callable[..., object]
    """Takes one tensor for each of `shapes`."""
    is_declared: bool = True
    """False for a guess, which counts only if the model then runs."""


def parameters_of(function: Callable[..., object]) -> Parameters | None:
    """None for an operator, which has no signature."""
    target = function.forward if isinstance(function, torch.nn.Module) else function
    if (schema := getattr(target, "schema", None)) is not None:
        return {
            item.name: Parameter(
                item.name,
                Parameter.KEYWORD_ONLY if item.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=None if item.has_default_value() else Parameter.empty,
                annotation=item.type.annotation_str,
            )
            for item in schema.arguments
            if item.name != "self"
        }
    try:
        return dict(inspect.signature(target).parameters)
    except (TypeError, ValueError):
        return None


def _is_single(parameter: Parameter) -> bool:
    return parameter.kind not in {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}


def required(parameters: Parameters) -> list[str]:
    return [name for name, p in parameters.items() if p.default is p.empty and _is_single(p)]


def _call(
    run: Callable[..., object], parameters: Parameters, values: Mapping[str, object]
) -> object:
    """By position for as long as that is possible. Other names go to `*args` or `**kwargs`."""
    keywords = dict(values)
    positional = []
    for name, parameter in parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional += [keywords.pop(key) for key in values if key.startswith("*")]
        elif parameter.kind < Parameter.VAR_POSITIONAL and name in keywords:
            positional.append(keywords.pop(name))
        else:
            break
    return run(*positional, **keywords)


def _plain(run: Callable[..., object], parameters: Parameters, slots: dict[str, Shape]) -> Binding:
    places = {name: index for index, name in enumerate(parameters)}
    keys = sorted(slots, key=lambda key: places.get(key, len(places)))
    names = (key.replace("*", "input_") for key in keys)
    shapes = (replace(slots[key], name=name) for key, name in zip(keys, names, strict=True))
    return Binding(
        tuple(shapes),
        lambda *tensors: _call(run, parameters, dict(zip(keys, tensors, strict=True))),
    )


def _in_order(parameters: Parameters, taken: Mapping[str, Shape], count: int) -> list[str] | None:
    """Places for so many more inputs: all that need one, and then the first of the others."""
    needed = [name for name in required(parameters) if name not in taken]
    spare: list[str] = []
    places: list[str] = []
    for name, parameter in parameters.items():
        more = [name] if _is_single(parameter) and name not in taken else []
        if parameter.kind is Parameter.VAR_POSITIONAL:
            more = [f"*{len(places) + index}" for index in range(count)]
        places += more
        spare += (place for place in more if place not in needed)
    if not len(needed) <= count <= len(places):
        return None
    return [place for place in places if place in needed or place in spare[: count - len(needed)]]


def argument_names(run: Callable[..., object], count: int) -> list[str]:
    """Those that so many arguments go to; none if they are too many or too few."""
    places = _in_order(parameters_of(run) or _ANY_NUMBER, {}, count) or []
    return [place.replace("*", "input_") for place in places]


class _InOrderOfUse(dict[str, torch.Tensor]):
    """For inputs that have no names: each key that the model asks for gets the next."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.unused = list(tensors)

    def __missing__(self, key: str) -> torch.Tensor:
        if not self.unused:
            raise KeyError(key)
        return self.setdefault(key, self.unused.pop(0))


def _packed(
    run: Callable[..., object],
    parameters: Parameters,
    slots: dict[str, Shape],
    rest: Sequence[Shape],
) -> Iterator[Binding]:
    """`rest` together as one argument."""
    needed = [name for name in required(parameters) if name not in slots]
    is_optional = not needed and not slots and len(parameters) == 1
    if is_optional:
        needed = [name for name, parameter in parameters.items() if _is_single(parameter)]
    if not rest or len(needed) != 1:
        return
    (holder,) = needed
    annotation = str(parameters[holder].annotation).lower()
    is_sequence = any(word in annotation for word in ("list", "tuple", "sequence"))
    is_mapping = any(word in annotation for word in ("dict", "mapping"))
    has_names = all(shape.name for shape in rest)
    items = [replace(s, name=s.name or f"{holder}_{index}") for index, s in enumerate(rest)]

    def call(*tensors: torch.Tensor) -> object:
        own = tensors[: len(items)]
        packed: object = list(own) if "list" in annotation else own
        if is_mapping or not is_sequence:
            keyed = dict(zip((item.name for item in items), own, strict=True))
            packed = keyed if has_names else _InOrderOfUse(own)
        others = dict(zip(slots, tensors[len(items) :], strict=True))
        result = _call(run, parameters, {holder: packed, **others})
        if isinstance(packed, _InOrderOfUse) and packed.unused:
            raise TypeError(f"it reads {len(packed)} keys of {holder}, but is given {len(own)}")
        return result

    yield Binding((*items, *slots.values()), call, is_declared=is_sequence or is_mapping)


def bindings(run: Callable[..., object], shapes: Sequence[Shape]) -> list[Binding]:
    """The ways in which they fit, the likeliest first. One with a parameter's name goes there."""
    found = parameters_of(run)
    parameters = _ANY_NUMBER if found is None else found
    singles = {name for name, parameter in parameters.items() if _is_single(parameter)}
    slots = {shape.name: shape for shape in shapes if shape.name in singles}
    rest = [shape for shape in shapes if shape.name not in singles]
    by_name = all(shape.name for shape in rest) and set(required(parameters)) <= slots.keys()
    packed = list(_packed(run, parameters, slots, rest))

    ways = [way for way in packed if way.is_declared]
    if by_name and any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values()):
        ways.append(_plain(run, parameters, slots | {shape.name: shape for shape in rest}))
    if by_name and slots:
        ways.append(_plain(run, parameters, slots))  # A tokenizer gives more than some models take.
    elif (places := _in_order(parameters, slots, len(rest))) is not None:
        ways.append(_plain(run, parameters, slots | dict(zip(places, rest, strict=True))))
    return ways + [way for way in packed if not way.is_declared]
