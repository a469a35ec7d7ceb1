"""Lists the synchronous calls of user code that are in progress, in memory that the supervisor process reads.

A call into C cannot be interrupted, and may hold the GIL, so only another process can act on it. Without a supervisor,
as under the Python API, there is no table and these functions do nothing.
"""

import itertools
import mmap
import struct
import threading
from contextvars import ContextVar
from typing import NamedTuple

from rollforge.errors import EpisodeError

NO_EPISODE = 0
_SLOT_COUNT = 4096
_SLOT = struct.Struct("qqqd?")  # the fields of CallRecord
_EMPTY_SLOT = bytes(_SLOT.size)
_HEARTBEAT_OFFSET = _SLOT_COUNT * _SLOT.size

_episode_key = ContextVar("episode_key", default=NO_EPISODE)
_table: "CallTable | None" = None


class CallRecord(NamedTuple):
    """One call of user code that is in progress."""

    call_id: int
    thread_id: int  # the native thread id
    episode_key: int
    timeout: float
    is_cleanup: bool


class CallTable:
    """A table of calls in shared memory, which must be created before the fork.

    `blocked_episode_keys` identifies the episodes that blocked earlier processes.
    """

    def __init__(self, blocked_episode_keys: frozenset[int]) -> None:
        self.blocked_episode_keys = blocked_episode_keys
        self.memory = mmap.mmap(-1, _HEARTBEAT_OFFSET + 1)
        self.free_offsets = list(range(0, _HEARTBEAT_OFFSET, _SLOT.size))
        self.call_ids = itertools.count(1)

    def list_calls(self) -> list[CallRecord]:
        """Return the calls that are in progress."""
        return [CallRecord(*fields) for fields in _SLOT.iter_unpack(self.memory[:_HEARTBEAT_OFFSET]) if fields[0]]

    def get_heartbeat(self) -> int:
        """Return a value that changes periodically while calls are in progress, unless a thread holds the GIL."""
        return self.memory[_HEARTBEAT_OFFSET]


def set_call_table(table: CallTable | None) -> None:
    """Set the table in which this process records its calls. None disables recording."""
    global _table
    _table = table


def was_restarted() -> bool:
    """Return whether the supervisor has killed an earlier process of this command."""
    return _table is not None and bool(_table.blocked_episode_keys)


def enter_episode(*identity: str | int) -> None:
    """Set the episode key that is recorded with the current asyncio task's subsequent calls.

    Raise EpisodeError if the episode blocked an earlier process.
    """
    if _table is None:
        return
    key = hash(identity)  # forks of one supervisor share its hash seed
    _episode_key.set(key)
    if key in _table.blocked_episode_keys:
        raise EpisodeError(
            "The episode took longer than env_timeout in a call that cannot be interrupted, so its process was killed.",
            retry=False,
        )


def get_episode_key() -> int:
    """Return the key of the current task's episode, or NO_EPISODE."""
    return _episode_key.get()


def add_call(episode_key: int, timeout: float, is_cleanup: bool) -> int | None:
    """Record a call on the current thread. Return its offset for `remove_call`, or None if no slot is available."""
    if _table is None:
        return None
    try:
        offset = _table.free_offsets.pop()
    except IndexError:
        return None
    thread_id = threading.current_thread().native_id
    _SLOT.pack_into(_table.memory, offset, next(_table.call_ids), thread_id, episode_key, timeout, is_cleanup)
    return offset


def remove_call(offset: int | None) -> None:
    """Free the slot at `offset`, which `add_call` returned."""
    if _table is not None and offset is not None:
        _table.memory[offset : offset + _SLOT.size] = _EMPTY_SLOT
        _table.free_offsets.append(offset)


def record_heartbeat() -> None:
    """Increment the heartbeat counter, which the supervisor polls to detect a thread that holds the GIL."""
    if _table is not None:
        _table.memory[_HEARTBEAT_OFFSET] = (_table.get_heartbeat() + 1) % 256
