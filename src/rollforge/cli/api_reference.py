"""Generates docs/api.md from the public API's docstrings: `python -m rollforge.cli.api_reference`."""

import inspect
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from docstring_parser import DocstringStyle, parse

import rollforge

_HEADER = """# Python API

This page is generated from the docstrings by `make docs`. [Settings](settings.md) lists the keywords.
"""
# Public names outside the top-level package, and the documented methods of each class.
_METHODS_BY_NAME = {
    "rollforge.Collector": ("collect",),
    "rollforge.Trainer": (
        *("collect", "forward_backward", "optimizer_step", "step"),
        *("train", "evaluate", "save", "request_stop", "close"),
    ),
    "rollforge.runs.tables.Run": ("read_episodes",),
    "rollforge.Sandbox": ("exec", "read_file", "write_file", "upload", "download", "restart", "close"),
    "rollforge.algorithms.grpo.Grpo": ("advantages", "assign_advantages", "policy_loss", "needs_a_pass"),
    "rollforge.algorithms.sft.Sft": ("token_loss",),
    "rollforge.algorithms.dpo.Dpo": ("pair_loss",),
    "rollforge.algorithms.kto.Kto": ("example_loss",),
    "rollforge.offline_rl.models.policy.ControlPolicy": ("act", "reset", "export_onnx"),
    "rollforge.data.rollouts.read_episodes": (),
}


def build_api_reference() -> str:
    """Return the Markdown text of docs/api.md."""
    names = dict.fromkeys([*(f"rollforge.{name}" for name in rollforge.__all__), *_METHODS_BY_NAME])
    blocks = [_HEADER]
    for name in sorted(names, key=lambda name: (name.count("."), name.rpartition(".")[2][0].isupper())):
        member = resolve_name(name)
        blocks += [f"## {name}\n", *_format_member(member)]
        for method_name in _METHODS_BY_NAME.get(name, ()):
            blocks += [f"### {member.__name__}.{method_name}\n", *_format_member(getattr(member, method_name))]
    return "\n".join(blocks)


def _format_member(member: Any) -> Iterator[str]:
    """Yield the Markdown blocks for a function or a class: its signature, description, arguments, result and errors."""
    if inspect.isroutine(member):
        yield f"`{member.__name__}{_format_parameters(member)}`\n"
    docstring = parse(inspect.getdoc(member) or "", DocstringStyle.GOOGLE)
    if docstring.description:
        yield f"{docstring.description.strip()}\n"
    items = [(f"`{parameter.arg_name}`", parameter.description) for parameter in docstring.params]
    items += [("Yields" if result.is_generator else "Returns", result.description) for result in docstring.many_returns]
    items += [(f"Raises `{error.type_name}`", error.description) for error in docstring.raises]
    if items:
        yield "".join(f"- {label}: {' '.join((text or '').split())}\n" for label, text in items)


def _format_parameters(function: Any) -> str:
    """Return the parameter list with defaults, and without `self` and annotations, which vary by Python version."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare))


if __name__ == "__main__":
    print(build_api_reference(), end="")
