"""Writes docs/api.md from the signatures and docstrings of `clickcross.jobs`. Run it with `make docs`."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clickcross import jobs
from clickcross.train.data.dataset import BatchDataset

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# Python API

Import the functions and the classes from `clickcross.jobs`. The results are what they return.
[Commands](commands.md) says which function each command calls.
`make docs` generates this page from the docstrings.
"""
# Their other methods serve the `score` command.
METHODS = {
    "Scorer": ["predict", "rank", "explain"],
    "Preparer": ["encode", "inputs"],
    "BatchDataset": ["set_epoch"],
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:    .*\n?)+)", re.MULTILINE)


def page() -> str:
    """Returns the Markdown of the reference."""
    exported = {name: getattr(jobs, name) for name in sorted(jobs.__all__)}
    functions = [value for value in exported.values() if inspect.isfunction(value)]
    classes = [value for value in exported.values() if inspect.isclass(value)]
    results = {result.__name__: result for function in functions for result in _result_classes(function)}
    results["BatchDataset"] = BatchDataset
    blocks = [INTRODUCTION, "## Functions\n"]
    blocks += [_entry("###", function.__name__, function) for function in functions]
    blocks += ["## Classes\n", *(block for cls in classes for block in _class_entries(cls))]
    blocks += [
        "## Results\n",
        *(block for _, cls in sorted(results.items()) for block in _class_entries(cls)),
    ]
    return "\n".join(blocks)


def _definition(function: Any) -> ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _result_classes(function: Any) -> Iterator[type]:
    """Yields the dataclass that the function returns, if it does, and those within it or above it."""
    name = ast.unparse(_definition(function).returns or ast.Constant(None))
    waiting: list[Any] = [getattr(sys.modules[function.__module__], name, None)]
    while waiting:
        kind = waiting.pop()
        waiting += getattr(kind, "__args__", ())
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield kind
            waiting += [*kind.__bases__, *(field.type for field in dataclasses.fields(kind))]


def _class_entries(cls: type) -> Iterator[str]:
    yield _entry("###", cls.__name__, cls)
    for name in METHODS.get(cls.__name__, []):
        yield _entry("####", f"{cls.__name__}.{name}", getattr(cls, name))


def _entry(level: str, name: str, value: Any) -> str:
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring.")
    text = SECTION.sub(_section, inspect.cleandoc(value.__doc__) + "\n")
    if dataclasses.is_dataclass(value) and (
        bases := [base for base in value.__bases__ if base is not object]
    ):
        text += f"\nIt also has the attributes of [`{bases[0].__name__}`](#{bases[0].__name__.lower()}).\n"
    return f"{level} `{name}`\n\n{_signature(name, value)}{text}"


def _signature(name: str, value: Any) -> str:
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    if function is None or (inspect.isclass(value) and name not in jobs.__all__):
        return ""
    definition = _definition(function)
    definition.args.args = [argument for argument in definition.args.args if argument.arg != "self"]
    for node in ast.walk(definition):
        # Quoted annotations are shown without their quotes.
        for part in ("annotation", "returns"):
            if isinstance(quoted := getattr(node, part, None), ast.Constant) and isinstance(
                quoted.value, str
            ):
                setattr(node, part, ast.Name(quoted.value))
    returns = f" -> {ast.unparse(definition.returns)}" if definition.returns and function is value else ""
    return f"```text\n{name}({ast.unparse(definition.args)}){returns}\n```\n\n"


def _section(match: re.Match[str]) -> str:
    title, body = match.groups()
    if title in ("Returns", "Yields"):
        return f"**{title}:** {' '.join(body.split())}\n"
    items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=    \S)", body))
    return f"**{title}:**\n\n" + "".join(f"- `{name}`: {meaning}\n" for name, _, meaning in items)


if __name__ == "__main__":
    PAGE.write_text(page())
