"""Defines the commands and their arguments. Each command is implemented by the module of the same name."""

from typing import Any

from rollforge import __version__
from rollforge.cli.flags import Parser, add_settings
from rollforge.config.base import Settings
from rollforge.config.evaluation import CheckSettings, EvalSettings, ScoreSettings
from rollforge.config.export import ModelExportSettings
from rollforge.config.offline_rl import (
    ControlEvalSettings,
    ControlTrainSettings,
    OfflineDatasetSettings,
    PolicySettings,
)
from rollforge.config.peer_names import TRL_BY_TRAINER
from rollforge.config.rollout import PromptSettings
from rollforge.config.serve import ServeEnvSettings, ServeModelSettings
from rollforge.config.train import TrainSettings
from rollforge.config.viewer import ViewSettings
from rollforge.errors import format_flag

_METRIC_HELP = "The metric whose final value is compared over seeds. Default: the validation reward or loss."


def build_parser() -> Parser:
    """Return the parser of the `rollforge` command, with all of its subcommands."""
    parser = Parser(prog="rollforge", description="Improve models with reinforcement learning.")
    parser.add_argument("--version", action="version", version=f"rollforge {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    jobs: list[tuple[str, list[type[Settings]], str]] = [
        ("train", [TrainSettings, ControlTrainSettings], "Train a model, or resume the run in --out."),
        (
            "eval",
            [EvalSettings, ControlEvalSettings],
            "Evaluate a model, an endpoint or a control policy, or resume the evaluation in --out.",
        ),
    ]
    for name, settings_classes, summary in jobs:
        job = _add_command(commands, name, summary, "[RECIPE] [--SETTING VALUE ...]")
        job.add_argument(
            "recipe", nargs="?", metavar="RECIPE", help="A built-in recipe or a YAML file. Flags override it."
        )
        add_settings(job, *settings_classes)

    sweep = _add_command(
        commands,
        "sweep",
        "Train a grid of settings and seeds, or resume the sweep in --out.",
        "[RECIPE] --grid NAME=VALUE,VALUE --seeds N N [--SETTING VALUE ...]",
    )
    sweep.add_argument("recipe", nargs="?", metavar="RECIPE", help="As for train.")
    sweep.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="X",
        help="A setting and its values, as lr=1e-5,2e-5, or with a JSON list after the =. Repeat the flag for several.",
    )
    sweep.add_argument(
        "--seeds", nargs="+", type=int, metavar="N", help="The seeds of each combination. Default: seed."
    )
    sweep.add_argument(
        "--parallel", type=int, default=1, metavar="N", help="Number of concurrent runs, on Ray if above 1. Default: 1."
    )
    sweep.add_argument("--metric", metavar="X", help=_METRIC_HELP)
    add_settings(sweep, TrainSettings, ControlTrainSettings)

    _add_import_command(commands)

    score = _add_command(commands, "score", "Rescore a run's episodes without running a model.", "RUN --env ENV [...]")
    score.add_argument("run", metavar="RUN", help="A run directory, or a NeMo Gym rollout file.")
    add_settings(score, ScoreSettings)
    compare = _add_command(
        commands, "compare", "Compare two evaluations task by task, or many runs grouped over seeds.", "RUN [RUN ...]"
    )
    compare.add_argument("runs", nargs="+", metavar="RUN", help="A run directory, or a directory of runs.")
    compare.add_argument("--metric", metavar="X", help=_METRIC_HELP)

    tokens = _add_command(commands, "tokens", "Show the token ids and loss mask of each row.", "FILE --model M")
    tokens.add_argument("file", metavar="FILE", help="Tasks, conversations, or prompts with completions.")
    tokens.add_argument("--limit", type=int, help="Maximum number of rows to read.")
    add_settings(tokens, PromptSettings)

    subcommands = _add_command_group(commands, "data", "Inspect or convert data sets of logged episodes.")
    inspect = _add_command(
        subcommands, "data inspect", "Show a data set's format, size, returns, spaces and problems.", "PATH"
    )
    convert = _add_command(
        subcommands,
        "data convert",
        "Convert control data to Minari, or a language model's episodes to or from NeMo Gym.",
        "PATH --out PATH",
    )
    convert.add_argument(
        "--out", metavar="PATH", help="A new directory or file, such as datasets/pump-v0 or rollouts.jsonl."
    )
    for command in (inspect, convert):
        command.add_argument("data", nargs="+", metavar="PATH", help="A file, a directory, a glob or a URL.")
        add_settings(command, OfflineDatasetSettings, exclude="data")
    export = _add_command(
        commands, "export", "Export a language model in bfloat16, or a control policy to ONNX.", "RUN [--out PATH]"
    )
    export.add_argument("run", metavar="RUN", help="A run directory, or any other model or adapter.")
    export.add_argument(
        "--out",
        metavar="PATH",
        help="A new directory for a language model. For a policy, a file. Default: RUN/policy.onnx.",
    )
    add_settings(export, ModelExportSettings, PolicySettings)

    subcommands = _add_command_group(commands, "env", "List, scaffold, check or play environments.")
    _add_command(subcommands, "env list", "List the built-in and installed environments.", "")
    new_command = _add_command(subcommands, "env new", "Create an environment and its test from a template.", "NAME")
    new_command.add_argument("name")
    new_command.add_argument("--harbor", action="store_true", help="Create a Harbor task directory instead.")
    for name, summary in [
        ("env check", "Score correct, incorrect, empty and malformed answers, without a model."),
        ("env play", 'Play one episode interactively. A line such as /add {"amount": 2} calls a tool.'),
    ]:
        env_command = _add_command(subcommands, name, summary, "ENV [...]")
        env_command.add_argument("env", metavar="ENV", help="A name, file.py:name or package.module:name.")
        add_settings(env_command, CheckSettings, exclude="env")

    subcommands = _add_command_group(commands, "serve", "Serve an environment or a model over HTTP.")
    server = _add_command(subcommands, "serve env", "Serve an environment.", "ENV [...]")
    server.add_argument("env", metavar="ENV", help="A name, file.py:name or package.module:name.")
    add_settings(server, ServeEnvSettings, exclude="env")
    server = _add_command(subcommands, "serve model", "Serve a model through OpenAI-compatible APIs.", "MODEL [...]")
    server.add_argument("model", metavar="MODEL", help=ServeModelSettings.model_fields["model"].description)
    add_settings(server, ServeModelSettings, exclude="model")

    view = _add_command(commands, "view", "Show a run, or a directory of runs, in a browser.", "DIR [--export FILE]")
    view.add_argument("directory", metavar="DIR")
    add_settings(view, ViewSettings)

    _add_command(commands, "doctor", "Report the device, versions and optional dependencies.", "")
    return parser


def _add_import_command(commands: Any) -> None:
    """Add `import`. Its module has another name, since `import` is a keyword."""
    command = _add_command(commands, "import", "Convert a NeMo RL recipe or a TRL config.", "FILE [--out RECIPE] [...]")
    command.set_defaults(module="rollforge.cli.import_recipe")
    command.add_argument("file", metavar="FILE", help="A YAML or JSON file.")
    command.add_argument("--out", metavar="RECIPE", help="A new YAML file. Default: the recipe is printed.")
    command.add_argument(
        "--trainer",
        choices=TRL_BY_TRAINER,
        metavar="X",
        help=f"For TRL: {', '.join(TRL_BY_TRAINER)}. Default: the trainer that the keys identify.",
    )
    command.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="KEY",
        help="Import without this refused key, although that changes the objective. Repeat the flag for several.",
    )
    command.add_argument(
        "--learners", type=int, metavar="N", help="Number of training devices. TRL's batch size is per device."
    )
    for name in ("model", "teacher", "env", "tasks", "data", "eval_tasks", "eval_data"):
        command.add_argument(format_flag(name), metavar="X", help=f"The recipe's {name}, instead of the file's.")


def _add_command_group(commands: Any, name: str, summary: str) -> Any:
    """Add a command that only contains subcommands, such as `env`, and return its subparsers action."""
    group = commands.add_parser(name, help=summary)
    group.set_defaults(parser=group)
    return group.add_subparsers(title="commands", metavar="COMMAND")


def _add_command(commands: Any, full_name: str, summary: str, usage: str) -> Parser:
    """Add the command `full_name`, such as "env check", and return its parser."""
    name = full_name.split()[-1]
    parser: Parser = commands.add_parser(
        name, help=summary, description=summary, usage=f"rollforge {full_name} {usage}"
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object, and nothing else, to stdout.")
    parser.set_defaults(module="rollforge.cli." + full_name.replace(" ", "."), parser=parser)
    return parser
