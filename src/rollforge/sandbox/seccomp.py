"""A seccomp filter for the system calls that namespaces and resource limits do not contain."""

import errno
import platform
import struct
from functools import cache

from rollforge.errors import InputError

# The kernel's keyrings hold the user's keys. The other calls allocate memory that belongs to no process.
_DENIED_CALLS = ("add_key", "request_key", "keyctl", "memfd_create", "memfd_secret", "shmget", "msgget", "semget")
# By machine: the audit architecture, and the numbers of _DENIED_CALLS.
_ARCHITECTURES = {
    "x86_64": (0xC000003E, (248, 249, 250, 319, 447, 29, 68, 64)),
    "aarch64": (0xC00000B7, (217, 218, 219, 279, 447, 194, 186, 190)),
}
_LOAD_WORD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_CALL_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_FIRST_X32_CALL_NUMBER = 0x40000000
_ALLOW = 0x7FFF0000
_FAIL_AS_UNIMPLEMENTED = 0x00050000 | errno.ENOSYS  # on which most programs use a fallback


@cache
def build_seccomp_filter() -> bytes:
    """Return the BPF program for bubblewrap's --seccomp. It also denies all calls of another ABI, such as i386."""
    if platform.machine() not in _ARCHITECTURES:
        raise InputError(f"Sandbox supports {' and '.join(_ARCHITECTURES)}, but this machine is {platform.machine()}.")
    architecture, call_numbers = _ARCHITECTURES[platform.machine()]
    # An instruction is an opcode, the instruction counts to skip if true and if false, and an operand.
    deny = (_RETURN, 0, 0, _FAIL_AS_UNIMPLEMENTED)
    program = [(_LOAD_WORD, 0, 0, _ARCHITECTURE_OFFSET), (_JUMP_IF_EQUAL, 1, 0, architecture), deny]
    program += [(_LOAD_WORD, 0, 0, _CALL_NUMBER_OFFSET), (_JUMP_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL_NUMBER), deny]
    for call_number in call_numbers:
        program += [(_JUMP_IF_EQUAL, 0, 1, call_number), deny]
    program.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
