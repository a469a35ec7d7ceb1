"""Starting a private Ray instance."""

import pytest
import ray

from rollforge import RollforgeError
from rollforge.cluster.placement import Node
from rollforge.cluster.ray_session import open_ray_session


def test_startup_failure_raises_rollforge_error(monkeypatch):
    def raise_timeout(*arguments, **options):
        raise TimeoutError("The current node timed out during startup.")

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", raise_timeout)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with (
        pytest.raises(RollforgeError, match="Ray did not start: The current node timed out"),
        open_ray_session(None, Node("127.0.0.1", 1, 0)),
    ):
        pass
