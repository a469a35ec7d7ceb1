"""Rollforge improves models with reinforcement learning."""

# The command cannot handle Ctrl-C until this module is imported, so it imports nothing at load time, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rollforge.api.collector import Collector
    from rollforge.api.data import convert_data, inspect_data
    from rollforge.api.evaluate import evaluate
    from rollforge.api.sweep import sweep
    from rollforge.api.train import train
    from rollforge.api.trainer import Trainer
    from rollforge.envs.trl_rewards import trl_rewards
    from rollforge.errors import EpisodeError, InputError, RollforgeError
    from rollforge.evaluation.compare import compare
    from rollforge.evaluation.env_check import check_environment
    from rollforge.evaluation.rescore import score
    from rollforge.images.references import load_images
    from rollforge.inference.reward_model import load_reward_model
    from rollforge.offline_rl.policy_loading import load_policy
    from rollforge.runs.tables import load_run
    from rollforge.sandbox.api import Sandbox
    from rollforge.types import Score

__version__ = "0.1.0"
__all__ = [
    "Collector",
    "EpisodeError",
    "InputError",
    "RollforgeError",
    "Sandbox",
    "Score",
    "Trainer",
    "check_environment",
    "compare",
    "convert_data",
    "evaluate",
    "inspect_data",
    "load_images",
    "load_policy",
    "load_reward_model",
    "load_run",
    "score",
    "sweep",
    "train",
    "trl_rewards",
]

# These are imported lazily, so that a command imports only the modules that it uses.
_MODULE_BY_NAME = {
    "Collector": "api.collector",
    "EpisodeError": "errors",
    "InputError": "errors",
    "RollforgeError": "errors",
    "Sandbox": "sandbox.api",
    "Score": "types",
    "Trainer": "api.trainer",
    "check_environment": "evaluation.env_check",
    "compare": "evaluation.compare",
    "evaluate": "api.evaluate",
    "convert_data": "api.data",
    "inspect_data": "api.data",
    "load_images": "images.references",
    "load_policy": "offline_rl.policy_loading",
    "load_reward_model": "inference.reward_model",
    "load_run": "runs.tables",
    "score": "evaluation.rescore",
    "sweep": "api.sweep",
    "train": "api.train",
    "trl_rewards": "envs.trl_rewards",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'rollforge' has no attribute '{name}'")
    from importlib import import_module

    from rollforge.utils.hub_environment import configure_hub_environment

    configure_hub_environment()
    return getattr(import_module(f"rollforge.{_MODULE_BY_NAME[name]}"), name)
