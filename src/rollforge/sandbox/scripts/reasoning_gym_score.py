"""Scores an answer with reasoning-gym. Some of its tasks call `eval` on the answer, so this runs in the sandbox."""

import ast
import builtins
from functools import cache
from typing import Any

import reasoning_gym
import sympy

_builtin_eval = builtins.eval
_ALLOWED_NODE_TYPES = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Call, ast.keyword),
)
_ALLOWED_FUNCTION_NAMES = {
    *sympy.functions.__all__,
    "Add",
    "Float",
    "Function",
    "Integer",
    "Mul",
    "Pow",
    "Rational",
    "Symbol",
}


def grade(answer: str, entry: dict[str, Any]) -> float:
    """Return the library's score for `answer`, with `eval` restricted for the duration of the call."""
    score_answer = _get_score_function(entry["metadata"]["source_dataset"])
    builtins.eval = _eval_restricted_expression  # type: ignore[assignment]
    try:
        return float(score_answer(answer, entry))
    finally:
        builtins.eval = _builtin_eval


@cache
def _get_score_function(task: str) -> Any:
    return reasoning_gym.get_score_answer_fn(task)


def _eval_restricted_expression(source: Any, names: dict[str, Any] | None = None, local_names: Any = None) -> Any:
    """Evaluate `source` like `eval`, but allow only literals, arithmetic and SymPy functions and constants.

    The expected answer is in this process, so `source` must not read the caller's variables or use introspection.
    """
    if not isinstance(source, str) or "_tuple_new" in (names or ()):  # typing's and namedtuple's own uses
        return _builtin_eval(source, names or {}, local_names)
    for node in ast.walk(ast.parse(source.strip(), mode="eval")):
        is_allowed_name = isinstance(node, ast.Name) and (
            node.id in _ALLOWED_FUNCTION_NAMES or _is_constant(node.id, names, local_names)
        )
        if not is_allowed_name and not isinstance(node, _ALLOWED_NODE_TYPES):
            raise ValueError("the answer should be a literal or a mathematical expression")
    return _builtin_eval(source, {**(names or {}), "__builtins__": {}}, local_names)


def _is_constant(name: str, *scopes: Any) -> bool:
    """Return whether `name` is a SymPy atom in one of `scopes`, such as pi or a symbol that the task defines."""
    return any(isinstance((scope or {}).get(name), sympy.Atom) for scope in scopes)
