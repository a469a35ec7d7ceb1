"""Loads and validates the inputs of a control run: its datasets, and the model that it starts from."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.data.task_sampler import compute_held_out_mask
from rollforge.errors import InputError
from rollforge.offline_rl.data.action_mask import attach_action_mask
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.loader import load_dataset
from rollforge.offline_rl.data.report import build_dataset_report, format_dataset_report
from rollforge.offline_rl.simulator import Simulator
from rollforge.utils.progress import Progress

if TYPE_CHECKING:
    from rollforge.offline_rl.warm_start import WarmStart


@dataclass(frozen=True)
class ControlInputs:
    """The inputs of a control run. Only a run that continues a model online may have no `dataset`."""

    dataset: OfflineDataset | None = None
    held_out: OfflineDataset | None = None
    fqe_dataset: OfflineDataset | None = None  # eval_data or, with eval_fraction, all of data for its coverage
    warm_start: "WarmStart | None" = None


def load_control_inputs(
    settings: ControlTrainSettings, simulator: Simulator | None, progress: Progress
) -> ControlInputs:
    """Return the inputs that `settings` names. PyTorch is imported only if there is a `model`."""
    env_spec = simulator.env_spec if simulator else EnvSpec()
    if settings.model is None:
        return _load_datasets(settings, env_spec, progress)
    from rollforge.offline_rl.warm_start import convert_to_policy_actions, load_warm_start

    warm_start = load_warm_start(settings, simulator, progress)
    if settings.data is None:
        return ControlInputs(warm_start=warm_start)
    policy = warm_start.build_policy(settings)
    inputs = _load_datasets(settings, policy.get_env_spec(env_spec.time_limit), progress)
    dataset, held_out = (
        None if part is None else convert_to_policy_actions(part, policy, progress)
        for part in (inputs.dataset, inputs.held_out)
    )
    return replace(inputs, dataset=dataset, held_out=held_out, warm_start=warm_start)


def _load_datasets(settings: ControlTrainSettings, env_spec: EnvSpec, progress: Progress) -> ControlInputs:
    dataset = load_dataset(settings.data, settings, env_spec, needs_rewards=settings.algorithm_spec.needs_rewards)
    dataset = attach_action_mask(dataset, settings.action_mask)
    if dataset.is_shuffled and (settings.history or settings.recurrent):
        raise InputError(
            "history and recurrent need complete episodes, but the rows of data are not consecutive steps. "
            "Add an episode column."
        )
    if dataset.is_shuffled and settings.online_steps and settings.algorithm_spec.is_calibrated_online:
        progress.log_warning("The rows of data are not consecutive steps, so the returns that calibrate CQL are rough.")
    progress.log_info(format_dataset_report(build_dataset_report(dataset)))
    training_dataset, held_out = _split_held_out(dataset, settings, env_spec.time_limit)
    return ControlInputs(training_dataset, held_out, dataset if settings.eval_fraction else held_out)


def _split_held_out(
    dataset: OfflineDataset, settings: ControlTrainSettings, time_limit: int | None
) -> tuple[OfflineDataset, OfflineDataset | None]:
    """Return the training dataset and the held-out dataset, which comes from `eval_data` or `eval_fraction`."""
    if settings.eval_data is not None:
        env_spec = EnvSpec(
            source="data",
            observation_space=dataset.observation_space,
            action_space=dataset.action_space,
            time_limit=time_limit,
            unit_actions=dataset.unit_actions,
            layout=dataset.layout,
        )
        held_out = load_dataset(settings.eval_data, settings, env_spec, "eval_data", needs_rewards=False)
        if held_out.unit_actions != dataset.unit_actions:
            raise InputError(
                "data and eval_data store actions in different units. "
                "Convert the RLlib dataset with `rollforge data convert`."
            )
        return dataset, held_out
    if not settings.eval_fraction:
        return dataset, None
    is_held_out = compute_held_out_mask(
        np.arange(len(dataset.lengths)), settings.eval_fraction, settings.seed, "episodes"
    )
    return dataset.select_episodes(~is_held_out), dataset.select_episodes(is_held_out)
