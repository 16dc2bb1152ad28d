"""public.txt lists what programs may rely on. A line may be added, on purpose; none may change or go."""

import dataclasses
import inspect
from pathlib import Path

import shardkit as sk
from shardkit.cli import make_parser
from shardkit.loader.report import Report
from shardkit.writer.summary import COUNTS, Summary

PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__call__", "__add__", "__enter__")


def parameters(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self":
            yield f"{name}({where}{parameter.name}{default})"


def members(name, kind):
    for member, value in vars(kind).items():
        if member in PROTOCOLS or not member.startswith("_"):
            is_method = inspect.isfunction(value) and member not in PROTOCOLS
            yield from parameters(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]


def surface():
    for name in sk.__all__:
        value = getattr(sk, name)
        yield from [name] if value is sk.ShardkitError else parameters(name, value)
        yield from members(name, value) if isinstance(value, type) else ()
    for name, kind in (("WebLoader.report()", Report), ("write()", Summary)):
        yield from members(name, kind)
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    yield from (f"write().counts[{key!r}]" for key in COUNTS)
    for command, parser in make_parser()._actions[-1].choices.items():
        for action in parser._actions[1:]:
            for flag in action.option_strings or [action.metavar]:
                yield from (
                    f"shardkit {command} {flag} {choice}".strip() for choice in action.choices or [""]
                )


def test_the_public_surface_is_the_listed_one():
    assert sorted(surface()) == sorted(Path(__file__).with_name("public.txt").read_text().splitlines())
