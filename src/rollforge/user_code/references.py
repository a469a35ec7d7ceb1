"""Finds the members of a class that its methods use, by inspecting their bytecode."""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any


def get_member_function(member: object) -> Any:
    """Return the underlying function of a method, static method, property or decorated method, or None."""
    for attribute in ("__func__", "fget", "func"):
        member = getattr(member, attribute, member)
    function = inspect.unwrap(member) if callable(member) else None
    return function if inspect.isfunction(function) else None


def find_used_members(cls: type) -> set[str]:
    """Return the attribute names that the methods of `cls` read from the instance or from a class.

    An overridden method counts only if its override refers to it. A method's references to itself do not count.
    """
    used_names: set[str] = set()
    for name in {name for base in cls.__mro__ for name in vars(base)}:
        for base in cls.__mro__:
            if name in vars(base):
                references = _find_member_references(vars(base)[name], base.__name__)
                used_names |= references - {name}
                if name not in references:
                    break
    return used_names


def find_assigned_attributes(member: object) -> set[str]:
    """Return the attribute names that the method `member` assigns on `self`."""
    function = get_member_function(member)
    return {
        instruction.argval
        for previous, instruction in (_pair_instructions(function.__code__) if function else ())
        if instruction.opname == "STORE_ATTR" and _get_loaded_name(previous) == "self"
    }


def _find_member_references(member: object, class_name: str) -> set[str]:
    """Return the attribute names that a method reads from its instance or class."""
    function = get_member_function(member)
    if function is None:
        return set()
    code = function.__code__
    instance_names = () if isinstance(member, staticmethod) else code.co_varnames[: min(1, code.co_argcount)]
    return set(_find_references(code, {"self", "cls", "__class__", class_name, *instance_names}))


def _find_references(code: CodeType, owner_names: set[str]) -> Iterator[str]:
    """Yield the attribute names that `code` loads from a variable in `owner_names`, a global or a call's result.

    Attributes of other local variables, such as `tokens.advantage`, are excluded.
    """
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_references(constant, owner_names)
        elif isinstance(constant, str) and "getattr" in code.co_names:
            yield constant
    for previous, instruction in _pair_instructions(code):
        loads_owner = _get_loaded_name(previous) in owner_names or previous.opname in ("LOAD_GLOBAL", "CALL", "COPY")
        if instruction.opname == "LOAD_SUPER_ATTR" or (instruction.opname == "LOAD_ATTR" and loads_owner):
            yield instruction.argval


def _pair_instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    return pairwise(instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")


def _get_loaded_name(instruction: dis.Instruction) -> str | None:
    """Return the name of the variable that `instruction` pushes last onto the stack. It may load two variables."""
    name = (
        instruction.argval[-1] if isinstance(instruction.argval, tuple) and instruction.argval else instruction.argval
    )
    return name if isinstance(name, str) else None
