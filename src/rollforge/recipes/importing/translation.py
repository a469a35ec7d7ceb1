"""The state of one import. Every key of the source ends up translated, listed as omitted, or refused."""

import reprlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rollforge.errors import InputError, add_error_location, format_flag
from rollforge.recipes.importing.interpolation import Interpolator
from rollforge.utils.secrets import redact_settings
from rollforge.utils.text import BOOLEAN_BY_WORD

type Requirements = Mapping[str, tuple[Sequence[object], str]]  # by key: the supported values, and the reason
type Omissions = Mapping[str, str]  # by reason: space-separated glob patterns of keys

DISABLED: tuple[object, ...] = (None, False, 0, "", [], {})  # the values that leave a feature off
NO_EQUIVALENT = "Rollforge has no equivalent"
NO_SAMPLING_FILTER = "the sampling settings are temperature, top_p and top_k"
PLACEMENT = "placement and speed, which you set with --learners, --samplers, --sampler, --*-parallel and --offload"
_VALUE_FORMAT = reprlib.Repr(maxstring=100)  # long enough for a model's name


class Translation:
    """Reads dotted keys from a peer's config, and collects Rollforge's settings and the keys that they do not cover.

    Attributes:
        settings: The translated settings.
        overrides: The settings that the user gave, which take precedence.
        omitted: The reason for each key that is not carried over, or only in part, with the objective intact.
        refused: The reason for each key that would change the objective.
    """

    def __init__(self, path: Path, tree: dict[str, Any], overrides: Mapping[str, Any]) -> None:
        self.path = path
        self.tree = tree
        self.overrides = overrides
        self.defaults: Mapping[str, Any] = {}  # the peer's values for absent keys
        self.has_interpolation = True
        self.settings: dict[str, Any] = {}
        self.omitted: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self._handled_keys: set[str] = set()

    def peek_value(self, key: str, default: Any = None) -> Any:
        """Return the value of `key` without marking it as handled, or else the peer's default, or else `default`."""
        try:
            with add_error_location(key):
                if self.has_interpolation:
                    return Interpolator(self.tree).resolve_path(tuple(key.split(".")))
                return self.tree[key]
        except KeyError:
            return self.defaults.get(key, default)

    def read_value(self, key: str, default: Any = None) -> Any:
        """Return the value of `key` as `peek_value` does, and mark it as handled."""
        self._handled_keys.add(key)
        return self.peek_value(key, default)

    def read_number(self, key: str, default: float | None = None, *, positive: bool = False) -> Any:
        """Return the number at `key`, or `default` if it is absent or null. Raise InputError if there is neither."""
        stored_value = self.read_value(key)
        value: Any = default if stored_value is None else stored_value
        if type(value) not in (int, float) or not abs(value) < float("inf") or (positive and value <= 0):
            raise InputError(f"{key} is {reprlib.repr(value)}, but should be a {'positive ' * positive}number.")
        return value

    def read_flag(self, key: str, default: bool = False) -> bool:
        """Return the boolean at `key`. Raise InputError if it has another type."""
        value = self.read_value(key, default)
        if isinstance(value, str):
            value = BOOLEAN_BY_WORD.get(value.lower(), value)
        if value not in (None, True, False):
            raise InputError(f"{key} is {reprlib.repr(value)}, but should be true or false.")
        return bool(value)

    def copy_values(self, setting_by_key: Mapping[str, str], section: str = "") -> None:
        """Copy each key of `section` that is not null to its setting."""
        for key, setting in setting_by_key.items():
            if (value := self.read_value(f"{section}.{key}" if section else key)) is not None:
                self.settings[setting] = value

    def drop_disabled_filters(self) -> None:
        """Remove a copied top_k or top_p that keeps every token. vLLM spells that top_k as -1."""
        for name, disabled_values in (("top_k", (0, -1)), ("top_p", (1,))):
            if self.settings.get(name) in disabled_values:
                del self.settings[name]

    def check_requirements(self, requirements: Requirements, section: str = "") -> None:
        """Refuse each key of `section` that is present, and has none of its supported values."""
        for name, (supported_values, reason) in requirements.items():
            key = f"{section}.{name}" if section else name
            if self.read_value(key, supported_values[0]) not in supported_values:
                self.refuse_key(key, reason)

    def omit_key(self, key: str, reason: str) -> None:
        """List `key` as not carried over, unless it is absent and has no default."""
        if self.read_value(key) is not None:
            self.omitted[key] = reason

    def refuse_key(self, key: str, reason: str) -> None:
        """Record that the objective would change because of `key`."""
        value = redact_settings({key: self.read_value(key)})[key]
        self.refused[key] = f"is {_VALUE_FORMAT.repr(value)}, and {reason}"

    def require_override(self, key: str, setting: str, reason: str) -> None:
        """Refuse `key`, unless the user has given `setting` to replace it."""
        if setting in self.overrides:
            self.omit_key(key, f"replaced by {format_flag(setting)}")
        else:
            self.refuse_key(key, f"{reason}. Give {format_flag(setting)}")

    def classify_remaining_keys(self, omissions: Omissions) -> None:
        """List each unhandled key that matches `omissions` or is off. Refuse the others, whose effect is unknown."""
        reason_by_pattern = {pattern: reason for reason, patterns in omissions.items() for pattern in patterns.split()}

        def classify_key(key: str, value: Any, inherited_reason: str | None) -> None:
            if key in self._handled_keys:
                return
            matches = (reason for pattern, reason in reason_by_pattern.items() if fnmatchcase(key, pattern))
            reason = next(matches, inherited_reason)
            is_partly_handled = any(handled_key.startswith(f"{key}.") for handled_key in self._handled_keys)
            if isinstance(value, dict) and value.get("enabled") is False:
                self.omitted[key] = "disabled in the recipe"
            elif isinstance(value, dict) and value and (is_partly_handled or not reason):
                for name, child in value.items():
                    classify_key(f"{key}.{name}", child, reason)
            elif reason:
                self.omitted[key] = reason
            elif value in DISABLED:
                self.omitted[key] = "unknown to Rollforge, and off or empty"
            else:
                self.refused[key] = "is unknown to Rollforge, so it may change the objective"

        for key, value in self.tree.items():
            classify_key(key, value, None)
