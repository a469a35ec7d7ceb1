"""Finds the changed settings that prevent resuming a control run with online steps."""

from typing import Any

from rollforge.config.online_rl import ONLINE_TRAINING_SETTINGS


def find_online_changes(stored: dict[str, Any], record: dict[str, Any], checkpoint_step: int) -> list[str]:
    """Describe each difference between the `stored` settings and `record` that contradicts the last checkpoint.

    The online settings and `steps` may change only while that checkpoint is an offline step under both.
    """
    has_online_steps = stored.get("online_steps") or record.get("online_steps")
    if not has_online_steps or checkpoint_step <= min(stored["steps"], record["steps"]):
        return []
    if stored["steps"] == record["steps"] and record["steps"] + record["online_steps"] < checkpoint_step:
        return [f"online_steps was {stored['online_steps']}, and can only grow"]
    return [
        f"{name} was {stored[name]} and is now {record[name]}"
        for name in ("steps", *ONLINE_TRAINING_SETTINGS)
        if stored.get(name, record[name]) != record[name]
    ]
