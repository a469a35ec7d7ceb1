"""Translates a NeMo RL recipe's data sets, prompt files and environment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollforge.errors import InputError
from rollforge.recipes.importing.translation import Translation
from rollforge.utils.files import read_settings_text


@dataclass(frozen=True)
class _HubDataset:
    """A data set that NeMo RL has built in, and that Rollforge can read from the Hub without its conversion code."""

    name: str
    split: str = "train"
    input_key: str | None = None  # None if the rows are already conversations or preference pairs
    output_key: str | None = None
    is_online_only: bool = False


_HUB_DATASETS = {
    "openmathinstruct2": _HubDataset("nvidia/OpenMathInstruct-2", "train_1M", "problem", "expected_answer"),
    "deepscaler": _HubDataset("agentica-org/DeepScaleR-Preview-Dataset", "train", "problem", "answer"),
    "aime2024": _HubDataset("HuggingFaceH4/aime_2024", "train", "problem", "answer"),
    "gsm8k": _HubDataset("openai/gsm8k:main", "train", "question", "answer", is_online_only=True),
    "tulu3_sft_mixture": _HubDataset("allenai/tulu-3-sft-mixture"),
    "tulu3preference": _HubDataset("allenai/llama-3.1-tulu-3-8b-preference-mixture"),
}
_STANDARD_PROCESSORS = (None, "math_hf_data_processor", "sft_processor")
_FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet")


class _DatasetSection:
    """The keys of data.train or data.validation, which fall back to data.default, and to data in older recipes."""

    def __init__(self, translation: Translation, name: str) -> None:
        self._translation = translation
        self._sections = [f"data.{name}", "data.default", "data"]

    def find_key(self, name: str) -> str:
        """Return the key that determines `name`, and mark the ones that it overrides as handled."""
        absent = object()
        keys = [f"{section}.{name}" for section in self._sections]
        present_keys = [key for key in keys if self._translation.read_value(key, absent) is not absent]
        return (present_keys or keys)[0]

    def read_value(self, name: str, default: Any = None) -> Any:
        """Return the value of `name`, or `default` if it is absent or null."""
        value = self._translation.read_value(self.find_key(name))
        return default if value is None else value


def translate_data(translation: Translation, is_online: bool) -> None:
    """Translate the data sections, and the environment of an online algorithm."""
    settings = translation.settings
    data_setting = "tasks" if is_online else "data"
    translation.copy_values({"data.max_input_seq_length": "max_prompt_tokens" if is_online else "max_tokens"})
    training = _DatasetSection(translation, "train")
    if isinstance(translation.peek_value("data.train"), list):
        translation.require_override("data.train", data_setting, "several data sets are not imported")
    elif translation.peek_value("data.train") and translation.peek_value("data.dataset_name"):
        translation.require_override("data.dataset_name", data_setting, "it conflicts with data.train")
        translation.omit_key("data.train", "it conflicts with data.dataset_name")
    elif data_setting in translation.overrides or not (source := _find_source(training, is_online)):
        translation.require_override(
            training.find_key("dataset_name"), data_setting, "NeMo RL's code converts its rows"
        )
        for name in ("data_path", "train_data_path", "subset", "split", "input_key", "output_key"):
            translation.omit_key(training.find_key(name), "it belongs to a data set that is not imported")
    else:
        settings[data_setting], settings["columns"] = source
    _translate_validation(translation, training, is_online)
    processor_key = training.find_key("processor")
    translation.check_requirements({processor_key: (_STANDARD_PROCESSORS, "that code builds the prompts")})
    _translate_prompt_files(translation, training)
    if is_online:
        _translate_environment(translation, training)


def _find_source(section: _DatasetSection, is_online: bool) -> tuple[str, dict[str, str]] | None:
    """Return the data set's path and `columns`, or None if Rollforge cannot read it."""
    name = str(section.read_value("dataset_name"))
    output_field = "answer" if is_online else "completion"
    dataset = _HUB_DATASETS.get(name.lower().replace("-", ""))
    if dataset and (is_online or not dataset.is_online_only):
        source = f"hf:{dataset.name}:{section.read_value('split', dataset.split)}"
        if dataset.input_key is None:
            return source, {}
        return source, {"prompt": dataset.input_key, output_field: section.read_value("output_key", dataset.output_key)}
    if name == "ResponseDataset":
        columns = {
            "prompt": section.read_value("input_key", "input"),
            output_field: section.read_value("output_key", "output"),
        }
    elif name == "BinaryPreferenceDataset":
        columns = {field: section.read_value(f"{field}_key", field) for field in ("prompt", "chosen", "rejected")}
    else:
        return None
    if not (path := section.read_value("data_path")):
        return None
    if str(path).endswith(_FILE_SUFFIXES):
        return path, columns
    parts = ["hf", path, section.read_value("subset"), section.read_value("split", "train")]
    return ":".join(str(part) for part in parts if part), columns


def _translate_validation(translation: Translation, training: _DatasetSection, is_online: bool) -> None:
    """Translate the validation set, if it has the training set's columns, or else the held-out fraction."""
    settings = translation.settings
    eval_setting = "eval_tasks" if is_online else "eval_data"
    if isinstance(translation.peek_value("data.validation"), dict) and eval_setting not in translation.overrides:
        source = _find_source(_DatasetSection(translation, "validation"), is_online)
        if source and source[1] == settings.get("columns"):
            settings[eval_setting] = source[0]
            if is_online:
                translation.copy_values({"data.validation.repeat": "eval_samples"})
    if eval_setting not in settings:
        translation.omit_key("data.validation", "give it as --eval-tasks or --eval-data, with the training columns")
    fraction_key = training.find_key("split_validation_size")
    if eval_setting in settings or eval_setting in translation.overrides:
        translation.omit_key(fraction_key, "the run has another validation set")
    elif fraction := translation.read_value(fraction_key):
        settings["eval_fraction"] = fraction
    elif settings.pop("eval_every", None):
        translation.omitted["val_period"] = "no validation set is imported"


def _translate_prompt_files(translation: Translation, training: _DatasetSection) -> None:
    """Inline the prompt files. Their paths are relative to NeMo RL's root, which is above the recipe."""
    for name, setting in {"prompt_file": "prompt_template", "system_prompt_file": "system_prompt"}.items():
        key = training.find_key(name)
        if not (file_name := translation.read_value(key)):
            continue
        candidates = (directory / str(file_name) for directory in (*translation.path.resolve().parents, Path.cwd()))
        if not (path := next(filter(Path.is_file, candidates), None)):
            translation.refuse_key(key, "that file is not in the working directory, or in one above the recipe")
            continue
        text = read_settings_text(path)
        if setting == "prompt_template":
            if text.replace("{{", "").replace("}}", "").replace("{}", "", 1).count("{") or "{}" not in text:
                raise InputError(f"{key}: {path} should have one {{}} for the prompt, and double every other brace.")
            try:
                text = text.format("{prompt}")
            except ValueError as error:
                raise InputError(f"{key}: {path} is not a format string: {error}.") from None
        translation.settings[setting] = text


def _translate_environment(translation: Translation, training: _DatasetSection) -> None:
    """Translate the math environment. Any other must be given as --env, except in distillation, which needs none."""
    name_key = training.find_key("env_name")
    environments = translation.peek_value("env")
    has_only_math = isinstance(environments, dict) and set(environments) == {"math"}
    if "env" in translation.overrides:
        translation.omit_key("env", "replaced by --env")
    elif has_only_math and translation.read_value(name_key, "math") == "math":
        translation.settings["env"] = "math"
        translation.read_value("env.math.enabled")
        translation.omit_key("env.math.math_verify_impl", "the math environment has its own answer extraction")
        translation.check_requirements({"env.math.verifier_type": (("math",), "only the math grader is imported")})
    elif translation.settings["algo"] == "distill":
        translation.omit_key("env", "distillation needs no reward")
    else:
        translation.require_override("env" if not has_only_math else name_key, "env", "only math is imported")
