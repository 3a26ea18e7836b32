"""The arguments of the `kerasrl` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from kerasrl import __version__, _checks
from kerasrl.callbacks.record_video import film, open_for_filming
from kerasrl.commands import names, settings
from kerasrl.commands.train import train
from kerasrl.saving.checkpoint import load_agent

_ENV = "a Gymnasium id, or module:function"
_SHARED_FLAGS = {
    "num-envs": "copies of the environment",
    "workers": "processes for those copies",
    "max-episode-steps": "truncates longer episodes",
}
_TRAIN_FLAGS = {
    "preset": "fast, frugal, or an environment's id",
    "steps": "environment steps for each seed, such as 1e6",
    "minutes": "training time for each seed",
    "seeds": "how many, from 0, or a list such as [7,8]; by default 1",
    "out": "the folder; by default runs/AGENT-ENV",
    "jobs": "seeds that train at once, by default 1; for auto, candidates that do",
    "baseline": "a rule for the report to compare with, as module:function",
    **_SHARED_FLAGS,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        flag = unknown[0].partition("=")[0]
        hint = _checks.nearest(flag, [f"--{name}" for name in arguments.flags])
        if not hint and flag.startswith("--") and arguments.command is _train:
            hint = f" For other settings, write `--set {flag[2:].replace('-', '_')}=VALUE`."
        parser.error(f"There is no argument {flag}.{hint}")
    try:
        arguments.command(arguments)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kerasrl", description="Trains and scores agents.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "Trains several seeds, and reports their scores. The same command resumes a run that was killed."
    command = commands.add_parser("train", help=about, description=about, allow_abbrev=False)
    command.add_argument("agent", metavar="AGENT", help="such as PPO, auto for a search, module:Class, or a .toml file")
    command.add_argument("env", metavar="ENV", nargs="?", help=_ENV)
    for name, meaning in _TRAIN_FLAGS.items():
        command.add_argument(f"--{name}", type=str if name in ("preset", "out") else settings.read_value, help=meaning)
    command.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="any setting, such as gamma=0.9"
    )
    command.set_defaults(command=_train, flags=[*_TRAIN_FLAGS, "set"])

    about = "Scores a saved agent."
    command = commands.add_parser("evaluate", help=about, description=about, allow_abbrev=False)
    command.add_argument("file", metavar="FILE", help="a .keras file, its URL, or hf://user/name")
    command.add_argument("env", metavar="ENV", help=_ENV)
    flags = {"episodes": "by default 10", "seed": "of the first episode; by default 0", **_SHARED_FLAGS}
    for name, meaning in flags.items():
        command.add_argument(f"--{name}", type=settings.read_value, help=meaning)
    command.add_argument("--video", nargs="?", const="episode.mp4", metavar="FILE.mp4", help="films the first episode")
    command.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="env_kwargs.KEY=VALUE",
        help="the environment's arguments",
    )
    command.set_defaults(command=_evaluate, flags=[*flags, "video", "set"], episodes=10, seed=0, workers=0)
    return parser


def _train(arguments: argparse.Namespace) -> None:
    with _plain_errors():
        values: dict[str, Any] = {"agent": arguments.agent}
        if arguments.agent.lower().endswith(".toml") or Path(arguments.agent).is_file():
            values = settings.read_file(Path(arguments.agent))
        for key in ("env", *(name.replace("-", "_") for name in _TRAIN_FLAGS)):
            if (value := getattr(arguments, key)) is not None:
                values[key] = value
        values = settings.override(values, settings.read_assignments(arguments.set))
        # So that the plot needs no screen.
        os.environ.setdefault("MPLBACKEND", "agg")
        train(settings.make_experiment(values))


def _evaluate(arguments: argparse.Namespace) -> None:
    with _plain_errors(), contextlib.ExitStack() as stack:
        values = settings.read_assignments(arguments.set)
        kwargs = settings.check_kwargs("env_kwargs", values.pop("env_kwargs", None))
        if values:
            raise ValueError(f"`evaluate` takes only `--set env_kwargs.KEY=VALUE`. Received: {', '.join(values)}.")
        # First, since its module may register the agent's class too.
        env = names.environment(arguments.env, kwargs, arguments.max_episode_steps)
        agent, filmed = load_agent(arguments.file, compile=False), None
        if arguments.video:
            if not arguments.video.endswith(".mp4"):
                raise ValueError(f"Expected `--video` to name an .mp4 file. Received: {arguments.video}.")
            filmed = stack.enter_context(contextlib.closing(open_for_filming(names.rendering(env))))
        options = {name: getattr(arguments, name) for name in ("num_envs", "workers", "max_episode_steps", "seed")}
        agent.evaluate(env, arguments.episodes, **options)
        if filmed is not None:
            Path(arguments.video).parent.mkdir(parents=True, exist_ok=True)
            film(agent, filmed, Path(arguments.video), arguments.max_episode_steps, arguments.seed)
            print(f"The first episode is in {arguments.video}.")


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """An error that kerasrl words itself needs no traceback. One from the user's own code keeps it."""
    try:
        yield
    except (OSError, gymnasium.error.Error) as error:
        sys.exit(f"kerasrl: {error}")
    except (ValueError, TypeError, ImportError) as error:
        last = error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        if last and not last.tb_frame.f_globals["__name__"].startswith(("kerasrl.", "keras.")):
            raise
        sys.exit(f"kerasrl: {error}")
