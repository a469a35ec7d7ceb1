"""Validates a custom objective, rejecting any member that training would silently ignore."""

import inspect
import sys
from difflib import get_close_matches

from rollforge.config.train import TrainSettings
from rollforge.errors import InputError, format_flag, suggest_closest_name
from rollforge.user_code.references import find_assigned_attributes, find_used_members, get_member_function

# Only the objective's methods use these members, so an override has no effect unless one of those methods uses it.
_INTERNAL_MEMBERS = ("advantages", "policy_loss", "compute_clipped_loss", "token_loss", "pair_loss", "mean_over")
_MEAN_OVER_VALUES = ("tokens", "episodes", "limit")


def check_overrides(objective: type, built_in: type) -> None:
    """Raise InputError for a member of `objective` that overrides nothing in `built_in` or that is never used."""
    used_names = find_used_members(objective)
    built_in_names = {name for name in dir(built_in) if not name.startswith("__")}
    called_names = {name for name in built_in_names if name not in _INTERNAL_MEMBERS or name in used_names}
    overridable_names = sorted(name for name in called_names if not name.startswith("_"))
    class_method_names = {name for name in called_names if _is_class_level(inspect.getattr_static(built_in, name))}
    for base in filter(_is_user_class, objective.__mro__):
        _check_class_methods(base, class_method_names)
        called_functions = {get_member_function(vars(base)[name]) for name in called_names & vars(base).keys()} - {None}
        instance_attributes = dict.fromkeys(set().union(*map(find_assigned_attributes, vars(base).values())))
        for name, member in (instance_attributes | dict(vars(base))).items():
            function = get_member_function(member)
            if name.startswith("__") or name in called_names or name in used_names or function in called_functions:
                continue
            label = f"algo: {base.__name__}.{name}"
            is_method = function is not None
            if name in built_in_names or (name in _INTERNAL_MEMBERS and not is_method):
                raise InputError(
                    f"{label} would have no effect, since neither {built_in.__name__} nor its subclass uses it. "
                    f"Extend another objective, or override one of: {', '.join(overridable_names)}."
                )
            if not is_method:
                cutoff = 0.85 if name in vars(base) else 1  # `self.step` is more likely state than a misspelled `steps`
                if setting_names := get_close_matches(name.lower(), TrainSettings.model_fields, n=1, cutoff=cutoff):
                    raise InputError(
                        f"{label} would have no effect. For the setting, give it as {format_flag(setting_names[0])}."
                    )
            if name not in vars(base):  # an instance attribute, which other code may read
                continue
            is_misspelled = bool(get_close_matches(name.lower().strip("_"), built_in_names, cutoff=0.75))
            if is_misspelled or (is_method and not name.startswith("_")):
                raise InputError(
                    f"{label} overrides nothing in {built_in.__name__} and is never used."
                    f"{suggest_closest_name(name.lower(), overridable_names)} The members to override are: "
                    f"{', '.join(overridable_names)}. Start the name of a helper with _."
                )
    mean_over = getattr(objective, "mean_over", "tokens")
    if hasattr(built_in, "mean_over") and not isinstance(mean_over, property) and mean_over not in _MEAN_OVER_VALUES:
        raise InputError(
            f"algo: {objective.__name__}.mean_over is {mean_over!r}, but should be one of: "
            f"{', '.join(_MEAN_OVER_VALUES)}."
        )


def _check_class_methods(base: type, class_method_names: set[str]) -> None:
    """Raise InputError if `base` defines any of `class_method_names` as an instance method or attribute."""
    for name, member in vars(base).items():
        is_bound_to_instance = inspect.isfunction(member) and member.__code__.co_varnames[:1] == ("self",)
        unreachable_names = find_assigned_attributes(member) | ({name} if is_bound_to_instance else set())
        if invalid_names := unreachable_names & class_method_names:
            raise InputError(
                f"algo: {base.__name__}.{min(invalid_names)} is called on the class, before there is an instance. "
                "Define it as a @staticmethod or a @classmethod."
            )


def _is_class_level(member: object) -> bool:
    return isinstance(member, staticmethod | classmethod)


def _is_user_class(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return package not in ("rollforge", "torch") and package not in sys.stdlib_module_names
