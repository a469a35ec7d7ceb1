"""The `eval_sets` setting: named validation sets of tasks or data."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, model_validator

from rollforge.config.algorithm import Examples
from rollforge.config.base import Settings, parse_json_object
from rollforge.config.rollout import TaskRows

DEFAULT_SET = "default"  # the name of the set from eval_tasks, eval_data or eval_fraction


class EvalSet(Settings):
    """One validation set. Its `tasks` are scored by the environment, and its `data` by the loss."""

    tasks: TaskRows = None
    data: Examples = []  # noqa: RUF012

    @model_validator(mode="before")
    @classmethod
    def _require_known_keys(cls, value: object) -> object:
        if isinstance(value, cls) or (isinstance(value, dict) and value.keys() <= cls.model_fields.keys()):
            return value
        raise ValueError('each set should be {"tasks": FILE} or {"data": FILE}')


def _validate_sets(eval_sets: dict[str, EvalSet]) -> dict[str, EvalSet]:
    for name, eval_set in eval_sets.items():
        if name == DEFAULT_SET:
            raise ValueError(f"the name '{name}' is reserved for eval_tasks, eval_data and eval_fraction")
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"the name '{name}' should have only letters, digits, '_', '-' and '.'")
        if not (eval_set.tasks or eval_set.data):
            raise ValueError(f"the set '{name}' has no tasks and no data")
    return eval_sets


EvalSets = Annotated[dict[str, EvalSet], BeforeValidator(parse_json_object), AfterValidator(_validate_sets)]
