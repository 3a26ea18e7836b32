"""`kerasrl train`: runs the seeds that are not finished, and reports on all."""

import concurrent.futures
import contextlib
import math
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kerasrl._compile_cache import sharing_compiled_programs
from kerasrl._plotting import plot_history
from kerasrl._statistics import mean_and_interval
from kerasrl.commands.auto import search_seed
from kerasrl.commands.folder import SeedFolder, read_json, write_table, write_text
from kerasrl.commands.report import read_baselines, write_report
from kerasrl.commands.settings import AUTO, Experiment
from kerasrl.saving import staging

Result = Mapping[str, float]
_SUMMARIES = ("scores.csv", "curves.png", "report.html")


def train(experiment: Experiment) -> list[Result]:
    out, baselines = experiment.out, read_baselines(experiment.baseline)
    folders = {seed: SeedFolder(out / f"seed-{seed}") for seed in experiment.seeds}
    with _alone_in(out):
        _refuse_other_runs(experiment)
        due = {seed: folder for seed, folder in folders.items() if not folder.result.exists()}
        for folder in due.values():
            folder.require_resumable()
        for seed, folder in due.items():
            write_text(folder.settings, experiment.run.to_json(seed))
        if is_search := experiment.run.agent == AUTO:
            for seed, folder in due.items():
                search_seed(folder, experiment.run, seed, experiment.jobs)
        else:
            with sharing_compiled_programs() as variables:
                _run_seeds(due, experiment.jobs or 1, variables)
        results = [read_json(folder.result) for folder in folders.values()]
        write_table(out / "scores.csv", results)
        print(f"\n{format_table(results)}\n")
        print(f"Each score is the mean return of {experiment.run.episodes} episodes that validation did not use.")
        if is_search:
            print(f"Each seed's agent is in {folders[experiment.seeds[0]].best} and so on, with its export beside it.")
        else:
            _plot(f"{experiment.run.agent} on {experiment.run.env}", list(folders.values()), out / "curves.png")
        write_report(experiment.run, list(folders.values()), results, baselines, out / "report.html")
    return results


def format_table(results: Sequence[Result]) -> str:
    kinds = [kind for kind in ("last", "best") if kind in results[0]]
    rows = [["Seed", "Steps", *(f"{kind.title()} weights" for kind in kinds)]]
    rows += [[str(r["seed"]), f"{r['steps']:,}", *(_score(r[kind]) for kind in kinds)] for r in results]
    if len(results) > 1:
        mean, low, high = mean_and_interval([[result[kind] for kind in kinds] for result in results])
        rows.append(["Mean", "", *map(_score, mean)])
        rows.append(["95% interval", "", *(f"{_score(a)} to {_score(b)}" for a, b in zip(low, high))])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("   ".join(cell.rjust(width) for cell, width in zip(row, widths)) for row in rows)


def _score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@contextlib.contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    with open(out / ".lock", "ab") as file:
        try:
            staging.lock(file.fileno(), wait=False)
        except BlockingIOError:
            raise ValueError(
                f"Another `kerasrl train` is running in {out}. Wait for it, or pass another `--out`."
            ) from None
        yield


def _refuse_other_runs(experiment: Experiment) -> None:
    for path in () if any(experiment.out.glob("seed-*/settings.json")) else map(experiment.out.joinpath, _SUMMARIES):
        if path.exists():
            raise ValueError(f"The run would overwrite {path}, which is from no seed there. Pass another `--out`.")
    for folder in map(SeedFolder, sorted(experiment.out.glob("seed-*"))):
        if not folder.has_work():
            continue
        if not folder.settings.exists():
            raise ValueError(f"{folder.path} has files, but no settings.json. Pass another `--out`.")
        if differences := experiment.run.differences(read_json(folder.settings)):
            raise ValueError(
                f"{folder.path} holds a run with other settings: {'; '.join(differences)}. Nothing was changed. "
                "Pass another `--out`."
            )


def _run_seeds(folders: Mapping[int, SeedFolder], jobs: int, variables: Mapping[str, str]) -> None:
    """After a failure, no further seed starts."""
    stopped, interrupted = threading.Event(), threading.Event()

    def run(seed: int) -> None:
        if stopped.is_set():
            return
        folder = folders[seed]
        print(f"Seed {seed} {'resumes' if folder.has_work() else 'starts'} in {folder.path}", flush=True)
        command = [
            sys.executable,
            "-P",
            "-m",
            "kerasrl.commands.seed",
            str(folder.path.absolute()),
            "auto" if jobs == 1 else "0",
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=variables) as process:
            while process.poll() is None:
                if interrupted.wait(0.1):
                    _interrupt(process)
                    return
            if process.returncode:
                stopped.set()
                raise ChildProcessError(f"Seed {seed} ended with code {process.returncode}. The same command resumes.")

    pool = concurrent.futures.ThreadPoolExecutor(jobs)
    try:
        list(pool.map(run, folders))
    except KeyboardInterrupt:
        interrupted.set()
        raise
    finally:
        stopped.set()
        try:
            pool.shutdown()
        finally:
            interrupted.set()


def _interrupt(process: subprocess.Popen[bytes]) -> None:
    """A terminal's Ctrl-C reaches the seed by itself. One that is still slow to end does so when its input closes."""
    assert process.stdin is not None
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    with contextlib.suppress(subprocess.TimeoutExpired, OSError):
        process.stdin.write(b"!")
        process.wait(5)


def _plot(label: str, folders: Sequence[SeedFolder], path: Path) -> None:
    logs = [folder.read_log() for folder in folders]
    curves = [{key: [row.get(key, math.nan) for row in rows] for key in ("episode_return", *rows[0])} for rows in logs]
    try:
        plot_history({label: curves}, "episode_return", path)
    except ImportError as error:
        print(f"There is no plot. {error} Then the same command draws it.")
    else:
        print(f"The curves are in {path}, and each seed's best policy is exported in {folders[0].export} and so on.")
