"""`rollforge.train`. It runs all validation that needs no model before PyTorch is imported."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollforge.algorithms.registry import get_base_algorithm, load_language_objective
from rollforge.cluster.runtime import validate_devices
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS, DATASET_ALGORITHMS, LANGUAGE_ALGORITHMS
from rollforge.config.base import GIVEN_IN_PYTHON
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.offline_rl.model_settings import get_model_defaults
from rollforge.recipes.loader import load_raw_values, resolve_settings
from rollforge.recipes.prompt_defaults import get_unset_prompt_settings
from rollforge.runs.adapter_paths import get_continuation_settings, resolve_base_source
from rollforge.runs.directory import RunDirectory
from rollforge.runs.model_paths import is_control_model, reject_missing_policy, resolve_model_source, verify_run_weights
from rollforge.runs.resume import claim_run_directory
from rollforge.runs.trackers import check_trackers
from rollforge.training.callbacks import CallbackList
from rollforge.utils.log import log_warning
from rollforge.utils.text import normalize_name

if TYPE_CHECKING:
    from rollforge.models.model_objects import ModelObject
    from rollforge.training.builder import TrainingJob
    from rollforge.training.inputs import TrainingInputs

_LORA_LR_MULTIPLIER = 10  # relative to the default lr of full fine-tuning


def train(
    recipe: str | Path | None = None, *, tokenizer: Any = None, callbacks: Sequence[object] = (), **overrides: Any
) -> dict[str, Any]:
    """Train a language model or a control policy, or resume the run in `out`.

    Args:
        recipe: The name of a built-in recipe, such as "quickstart", or the path of a YAML file.
        tokenizer: The tokenizer of a model object, as in `Trainer`.
        callbacks: For a language model, callbacks as in `Trainer`.
        **overrides: Any setting of `rollforge train`, which takes precedence over the recipe. `model`, `env` and `algo`
            may also be Python objects. `tasks` and `data` may be a list of rows or a data frame, and control data a
            dict of arrays.

    Returns:
        The run's summary, which is also written to summary.json. Its keys include `steps`, `out` (the run directory)
            and `model` (the directory of the trained model). With `dry_run`, the placement and memory estimate instead.

    Raises:
        InputError: A setting, file or row is invalid, or `out` contains a different run.
        RollforgeError: Training could not continue, for example because it diverged or the disk is full.
    """
    settings, model_object = resolve_job(recipe, overrides, tokenizer)
    if isinstance(settings, ControlTrainSettings):
        if callbacks:
            raise InputError("callbacks are for language models, and this job is for control.")
        from rollforge.offline_rl.builder import train_control

        return train_control(settings, Path(recipe).stem if recipe else None)
    hooks = CallbackList(callbacks)
    with open_inputs(settings) as inputs:
        if settings.dry_run:
            from rollforge.training.dry_run import plan_language_run

            return plan_language_run(settings)
        with open_training_job(settings, inputs, recipe) as job:
            from rollforge.training.trainer import train_with_restarts

            summary = train_with_restarts(job, hooks)
            if model_object:
                model_object.load_trained_weights(job.run_directory.path)
            return summary


def resolve_job(
    recipe: str | Path | None, overrides: dict[str, Any], tokenizer: Any
) -> "tuple[TrainSettings | ControlTrainSettings, ModelObject | None]":
    """Return the settings and, if `model` is an object, that object. `settings.model` is then its saved copy."""
    if not hasattr(overrides.get("model"), "state_dict"):
        if tokenizer is not None:
            raise InputError("tokenizer is for a model object. A model name or directory uses its own tokenizer.")
        return resolve_train_settings(recipe, overrides), None
    from rollforge.models.model_objects import ModelObject

    model_object = ModelObject(overrides["model"], tokenizer)
    if conflicting_names := sorted(model_object.lora_settings.keys() & overrides.keys()):
        raise InputError(f"model already has a LoRA adapter, which determines {', '.join(conflicting_names)}.")
    settings = resolve_train_settings(recipe, overrides | model_object.lora_settings | {"model": GIVEN_IN_PYTHON})
    if not isinstance(settings, TrainSettings):
        raise InputError("For control, model should be the directory of a run, not a Python object.")
    return model_object.attach_to_run(settings), model_object


def resolve_train_settings(
    recipe: str | Path | None, overrides: dict[str, Any]
) -> TrainSettings | ControlTrainSettings:
    """Return the validated settings of a language model job or a control job, with the algorithm's defaults."""
    values = load_raw_values(TrainSettings, recipe, overrides)
    algo = values.get("algo")
    if isinstance(algo, str) and normalize_name(algo) in (*LANGUAGE_ALGORITHMS, *CONTROL_ALGORITHMS):
        values["algo"] = overrides["algo"] = normalize_name(algo)
    reject_missing_policy(values.get("model"))
    if is_control_model(values.get("model")):
        defaults = {name: value for name, value in get_model_defaults(values).items() if name not in values}
        values |= defaults
        overrides = defaults | overrides
    elif values.get("online_steps") and values.get("algo") not in CONTROL_ALGORITHMS:
        raise InputError(
            f"online_steps is for control, so algo (--algo) should be one of {', '.join(CONTROL_ALGORITHMS)}, or model "
            "a control run. bc and marwil continue with PPO."
        )
    if values.get("data") is not None and "algo" not in values:
        algorithm_names = ", ".join(dict.fromkeys([*DATASET_ALGORITHMS, *CONTROL_ALGORITHMS]))
        message = f"algo (--algo) is required with data. Give one of: {algorithm_names}."
        if "env" in values and "model" in values:
            message += " For prompts that env scores, give the file as --tasks."
        raise InputError(message)
    base_algorithm = get_base_algorithm(algo := values.get("algo", "grpo"))
    if algo in CONTROL_ALGORITHMS and (algo not in LANGUAGE_ALGORITHMS or not _is_language_model_job(values)):
        control_settings = resolve_settings(ControlTrainSettings, recipe, overrides, alternative_class=TrainSettings)
        check_trackers(control_settings.track)
        return validate_devices(control_settings)
    defaults = {"lr": TrainSettings.model_fields["lr"].default, **LANGUAGE_ALGORITHMS[base_algorithm].defaults}
    if isinstance(model := values.get("model"), str | Path):
        defaults |= get_continuation_settings(str(Path(model).expanduser()), values)
    if str((defaults | values).get("lora_rank", 0)) != "0":
        defaults["lr"] = round(defaults["lr"] * _LORA_LR_MULTIPLIER, 12)
    overrides = {key: value for key, value in defaults.items() if key not in values} | overrides
    if "steps" in overrides:  # an override of either steps or epochs replaces the recipe's value of both
        overrides.setdefault("epochs", None)
    settings = resolve_settings(TrainSettings, recipe, overrides, alternative_class=ControlTrainSettings)
    if "epochs" in overrides and "steps" not in overrides:
        settings.model_fields_set.discard("steps")
    settings = settings.resolve_for_algorithm(base_algorithm)
    return settings if settings.plans_other_hardware else validate_devices(settings)


def _is_language_model_job(values: dict[str, Any]) -> bool:
    """Return whether `values` configure a language model job. `algo` alone is ambiguous for bc and marwil."""
    data = values.get("data")
    paths = [item for item in (data if isinstance(data, list) else [data]) if isinstance(item, str | Path)]
    if (model := values.get("model")) is not None:
        return not (is_control_model(model) or values.get("online_steps"))
    return any(RunDirectory(path).is_run and not is_control_model(path) for path in paths)


def open_inputs(settings: TrainSettings) -> "closing[TrainingInputs]":
    """Validate the programs and models that `settings` names, and read its tasks and data."""
    from rollforge.inference.vllm_process import find_program
    from rollforge.serve.model.run_hooks import check_serving_settings
    from rollforge.training.inputs import read_inputs

    check_trackers(settings.track)
    check_serving_settings(settings)
    if settings.sampler == "vllm" and not (settings.vllm_url or settings.cluster or settings.plans_other_hardware):
        find_program(settings.vllm_path)
    for model in filter(None, [settings.model, settings.teacher, settings.critic]):
        resolve_base_source(resolve_model_source(model))
        verify_run_weights(model)
    if unset_settings := get_unset_prompt_settings({name: value for name, value in settings if value}):
        log_warning(
            f"{settings.model} was trained with {', '.join(unset_settings)}, which this run lacks.",
            quiet=settings.quiet,
        )
    return closing(read_inputs(settings))


def claim_training_directory(
    settings: TrainSettings, inputs: "TrainingInputs", recipe: str | Path | None, has_custom_loop: bool = False
) -> AbstractContextManager[tuple[RunDirectory, TrainSettings]]:
    """Return `claim_run_directory` for a language model run, whose default name is that of `recipe`."""
    from rollforge.envs.mixture import fingerprint_mixture_inputs
    from rollforge.user_code.fingerprint import compute_code_fingerprint

    if settings.algo not in LANGUAGE_ALGORITHMS:
        inputs.fingerprints["algo"] = compute_code_fingerprint(
            load_language_objective(settings.algo), isinstance(settings.algo, str)
        )
    name = inputs.mixture.name if settings.is_scored and not settings.data else settings.base_algorithm
    name = Path(recipe).stem if recipe else name
    fingerprint_inputs = partial(fingerprint_mixture_inputs, inputs.mixture, settings.env_args)
    return claim_run_directory(name, settings, inputs.fingerprints, fingerprint_inputs, has_custom_loop)


@contextmanager
def open_training_job(
    settings: TrainSettings, inputs: "TrainingInputs", recipe: str | Path | None, has_custom_loop: bool = False
) -> Iterator["TrainingJob"]:
    """Lock the run directory, and yield the job."""
    with claim_training_directory(settings, inputs, recipe, has_custom_loop) as (run_directory, run_settings):
        from rollforge.training.builder import TrainingJob

        yield TrainingJob(run_settings, run_directory, inputs)
