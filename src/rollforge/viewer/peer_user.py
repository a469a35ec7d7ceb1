"""Checks whether a loopback connection was opened by the user who runs this process."""

import os
from pathlib import Path

_TCP_TABLE_PATH = Path("/proc/net/tcp")  # Linux only
_ESTABLISHED = "01"


def is_same_user(client_port: int, server_port: int) -> bool:
    """Return whether this process's user owns the established connection from `client_port` to `server_port`."""
    endpoints = [f"0100007F:{port:04X}" for port in (client_port, server_port)]  # 127.0.0.1
    lines = _TCP_TABLE_PATH.read_text().splitlines() if _TCP_TABLE_PATH.exists() else []
    # Columns: index, both endpoints, state, three counters, uid. A closed connection is listed with root's uid.
    return any(row[1:4] == [*endpoints, _ESTABLISHED] and row[7] == str(os.getuid()) for row in map(str.split, lines))
