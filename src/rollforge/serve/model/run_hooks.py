"""A run's entry points for `serve_port`. Server modules are imported only if that setting is set."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from rollforge.config.rollout import RolloutSettings
from rollforge.errors import InputError
from rollforge.rollout.policy import Policy
from rollforge.utils.aio import RunCoroutine


def check_serving_settings(settings: RolloutSettings) -> None:
    """Raise InputError if `serve_port` or `serve_args` is invalid for this run."""
    if settings.serve_port is not None:
        from rollforge.serve.model.live_policy import validate_server_settings

        if getattr(settings, "data", None):
            raise InputError("serve_port needs a run that samples. For one that reads data, serve its result instead.")
        validate_server_settings(settings)
    elif settings.serve_args:
        raise InputError("serve_args needs serve_port.")


def serve_policy_if_enabled(
    settings: RolloutSettings, policy: Policy, run_coroutine: RunCoroutine, log_info: Callable[[str], None]
) -> AbstractContextManager[None]:
    """Return a context manager that serves `policy` on `serve_port`, or does nothing if that is unset."""
    if settings.serve_port is None:
        return nullcontext()
    from rollforge.serve.model.live_policy import serve_live_policy

    return serve_live_policy(settings, policy, run_coroutine, log_info)
