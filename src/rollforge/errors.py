"""Exceptions that are reported without a traceback. Any other exception is a bug, and is reported with one."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rollforge.utils.secrets import redact_secrets

_MAX_MESSAGE_CHARACTERS = 8_000
_MAX_REDACTED_CHARACTERS = 32_000


class RollforgeError(Exception):
    """The base class of the errors that end a job. Secrets are redacted from the message.

    Attributes:
        exit_code: The command's exit code, which is 1.
    """

    exit_code = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_secrets(_truncate_middle(str(message), _MAX_REDACTED_CHARACTERS)))


class InputError(RollforgeError):
    """A setting, file or row is invalid. The message names the location, the cause and the fix.

    Attributes:
        exit_code: The command's exit code, which is 2.
    """

    exit_code = 2


class EpisodeError(Exception):
    """An infrastructure failure in one episode. It is recorded on the episode, which is excluded from every score.

    Args:
        cause: The error message. It is truncated, and secrets are redacted from it.
        retry: Whether to run the episode again, up to the `retries` setting.
    """

    def __init__(self, cause: str, *, retry: bool = True) -> None:
        super().__init__(sanitize_message(str(cause)))
        self.retry = retry  # pickled with it, as part of its __dict__


class RewardError(EpisodeError):
    """The environment raised, or returned an invalid reward, for a completion. The message is the traceback.

    If the last attempt raises it, the episode gets the reward floor, so a model never gains from causing it.
    """


class RecoverableError(RollforgeError):
    """The job cannot continue, but its state is valid and should be saved."""


class MicroBatchMemoryError(RecoverableError):
    """A backward pass ran out of memory and left partial gradients. Another attempt will use smaller micro-batches."""


class MissingWeightsError(RecoverableError):
    """A sampler is alive, but does not have the current weights, so they must be sent to it again."""


class WorkerLostError(RollforgeError):
    """A worker process or a node of the run has died or is unresponsive."""


class CollectiveError(WorkerLostError):
    """A collective operation between learners failed. The root cause is an error on one of the other ranks."""


def sanitize_message(message: str) -> str:
    """Return an error message of bounded length, without secrets or lone surrogates."""
    # The second truncation removes any secret that the first one split, and that redaction therefore missed.
    redacted = redact_secrets(_truncate_middle(message, _MAX_REDACTED_CHARACTERS))
    return _truncate_middle(redacted.encode(errors="backslashreplace").decode(), _MAX_MESSAGE_CHARACTERS)


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    marker = " [truncated] "
    tail_length = max_length // 4
    return text[: max_length - tail_length - len(marker)] + marker + text[-tail_length:]


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Prefix the message of an InputError from the block with `location`, such as a file and line."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error


def suggest_closest_name(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean '...'?" for the candidate that is most similar to `name`, or "" if none is similar."""
    matches = difflib.get_close_matches(name, list(candidates))
    matches.sort(key=lambda match: sorted(match) != sorted(name))  # a transposition is the most likely typo
    return f" Did you mean '{matches[0]}'?" if matches else ""


def format_flag(name: str) -> str:
    """Return the command-line flag of the setting `name`, such as --group-size for group_size."""
    return "--" + name.replace("_", "-")


def make_divergence_error(description: str) -> RollforgeError:
    """Return the error for a non-finite loss, gradient or weight. `description` names the value and the step."""
    return RollforgeError(
        f"{description}: not finite, so training has diverged. Existing checkpoints are valid. "
        "Start a run with a lower --lr."
    )
