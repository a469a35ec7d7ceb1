"""Reads the flags with which data sets exclude a message from the loss."""

from rollforge.data.fields import Fields, format_ignore_hint, has_value
from rollforge.data.literals import decode_list
from rollforge.errors import InputError
from rollforge.types import Message
from rollforge.utils.text import parse_boolean, to_snake_case

# Keys whose false value excludes a message from the loss, in the formats of OpenAI, Axolotl, ms-swift and slime.
TRAIN_KEYS = (
    *("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss", "has_loss", "compute_loss"),
    *("train", "training", "trainable", "trained", "learn"),
)
_INVERTED_KEYS = ("masked",)  # torchtune
_UNSUPPORTED_KEYS = {
    "mask": "is ambiguous, since some formats train a message whose mask is 1 and others skip it",
    **dict.fromkeys(("train_detail", "training_detail"), "selects character spans, which is not supported"),
}
_ROW_MASK_FIELDS = ("weight", "loss_weight", "loss_mask", "trainable", "completion_mask", "assistant_masks")
FLAG_KEYS = frozenset((*TRAIN_KEYS, *_INVERTED_KEYS, *_UNSUPPORTED_KEYS))


def apply_loss_flags(message: Message, location: str) -> Message:
    """Return the message with `weight` 0 if any of its flags excludes it. Raise InputError for an unusable flag."""
    if len(message) == 2:
        return message
    flags = {}
    for key, value in message.items():
        name = to_snake_case(str(key))
        if name in _UNSUPPORTED_KEYS and has_value(value):
            raise InputError(f"{location}: '{key}' {_UNSUPPORTED_KEYS[name]}. Give 'weight' 0 or 1 instead.")
        if name in (*TRAIN_KEYS, *_INVERTED_KEYS) and has_value(value):
            if (flag := parse_boolean(value)) is None:
                raise InputError(f"{location}: '{key}' should be 0 or 1, not {str(value)[:40]!r}.")
            flags[key] = not flag if name in _INVERTED_KEYS else flag
    if message["role"] != "assistant":
        # OpenAI's `weight` is defined for assistant messages only. Any other flag requests a loss on this message.
        for key, is_trained in flags.items():
            if is_trained and to_snake_case(key) != "weight":
                raise InputError(
                    f"{location}: '{key}' asks to train a {message['role']} message, but only assistant messages are "
                    "trained. Remove the flag."
                )
        return message
    if len(set(flags.values())) > 1:
        raise InputError(f"{location}: {' and '.join(map(repr, flags))} disagree on whether the message is trained.")
    if all(flags.values()) or message.get("weight") == 0:
        return message
    return message | {"weight": 0}


def require_no_row_loss_mask(row: Fields, location: str) -> None:
    """Raise InputError if a field of the row, as opposed to a key of a message, excludes anything from the loss."""
    if not row.has_any(*_ROW_MASK_FIELDS):
        return
    for name in _ROW_MASK_FIELDS:
        if any(parse_boolean(flag) is False for flag in decode_list(row.get(name))):
            raise InputError(
                f"{location}, field '{name}' holds a 0, but loss flags are read only from messages. Give the message "
                f"'weight' 0 or the row 'label' false, or ignore the field with {format_ignore_hint(name)}."
            )
