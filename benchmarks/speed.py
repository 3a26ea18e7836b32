"""Steps a second through `fit`, beside Stable-Baselines3, SBX and Rejax.

    pip install ".[benchmarks]" && pip install --no-deps gymnax==0.0.9 rejax
    python benchmarks/speed.py                      # every workload but Atari
    python benchmarks/speed.py ppo-atari whole      # some; "whole" times a process from start to exit
    python benchmarks/speed.py ppo --against HEAD~  # beside another commit of kerasrl, and nothing else
    python benchmarks/speed.py start-ppo seeds      # seconds to start, and for eight seeds; kerasrl alone

Each library lives in a process of its own, a peer once with all threads and once with one. They take turns, so
only one runs at a time. A ratio is taken within each round of turns, and the rounds give its median and range.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import starts
import workloads

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "NPROC": "1"}
ONE_THREAD["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
# A name, and its environment variables.
CONTENDERS = [
    ("kerasrl", {"KERAS_BACKEND": "tensorflow"}),
    ("kerasrl-jax", {"KERAS_BACKEND": "jax"}),
    ("stable_baselines3", {}),
    ("stable_baselines3", ONE_THREAD),
    ("sbx", {}),
    ("sbx", ONE_THREAD),
    ("rejax", {}),
    ("rejax", ONE_THREAD),
    ("limit", {}),
]
PEERS = ("stable_baselines3", "sbx")
WHOLE_STEPS = 200_000
RUN_SECONDS = 1.0


class Timing(NamedTuple):
    rate: float
    compile_seconds: float


def make(contender: str, work: workloads.Workload) -> workloads.Runner | None:
    if contender in PEERS:
        # Or their optional logger would load TensorFlow, which their users need not have.
        sys.modules["tensorboard"] = None  # type: ignore[assignment]
        return workloads.make_peer(importlib.import_module(contender), work)
    makers = {"limit": workloads.make_limit, "rejax": workloads.make_rejax}
    return makers.get(contender, workloads.make_kerasrl)(work)


def serve(contender: str) -> None:
    """Answers each workload's name on stdin with a rate, and with the seconds that compiling it took.

    The first request warms it up, and sizes the runs.
    """
    current, runner, steps = None, None, 0
    first_seconds = first_steps = 0.0
    for name in map(str.strip, sys.stdin):
        work = workloads.WORKLOADS[name]
        with contextlib.redirect_stdout(sys.stderr):
            if name != current:
                current, runner, steps = name, make(contender, work), work.steps
                start = time.perf_counter()
                first_steps = runner(steps) if runner else 0
                first_seconds = time.perf_counter() - start
            start = time.perf_counter()
            rate = runner(steps) / (time.perf_counter() - start) if runner else 0
            steps = max(round(rate * RUN_SECONDS), work.steps)
        print(rate, first_seconds - first_steps / rate if rate else 0, flush=True)


def launch(mode: str, contender: str, variables: dict[str, str]) -> subprocess.Popen[str]:
    pipe, quiet = subprocess.PIPE, {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, __file__, mode, contender]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | quiet | variables)


def ask(process: subprocess.Popen[str], name: str) -> Timing:
    assert process.stdin is not None and process.stdout is not None
    print(name, file=process.stdin, flush=True)
    return Timing(*map(float, process.stdout.readline().split()))


def time_whole(contender: str, variables: dict[str, str]) -> Timing:
    if contender in ("limit", "rejax"):
        return Timing(0, 0)
    start = time.perf_counter()
    with launch("--whole", contender, variables) as process:
        process.communicate()
    assert process.returncode == 0
    return Timing(WHOLE_STEPS / (time.perf_counter() - start), 0)


def summarize(contenders: list[str], rounds: list[list[Timing]]) -> dict[str, dict]:
    """Each contender's rates at its better thread setting, and our ratios to each kind of peer."""
    rates: dict[str, list[float]] = {}
    compiling = {}
    for contender, timings in zip(contenders, zip(*rounds)):
        own = [round(timing.rate, 1) for timing in timings]
        if statistics.median(own) > statistics.median(rates.get(contender, [0])):
            rates[contender], compiling[contender] = own, round(timings[-1].compile_seconds, 1)
    faster = max((peer for peer in PEERS if peer in rates), key=lambda peer: statistics.median(rates[peer]), default="")
    pairs = [(ours, peer) for ours in ("kerasrl", "kerasrl-jax") for peer in (faster, "rejax", f"{ours}-before")]
    ratios = {}
    for ours, peer in pairs:
        if ours in rates and peer in rates:
            each = [mine / theirs for mine, theirs in zip(rates[ours], rates[peer])]
            ratios[f"{ours} / {peer}"] = [round(pick(each), 2) for pick in (statistics.median, min, max)]
    medians = {contender: statistics.median(own) for contender, own in rates.items()}
    return {"rates": medians, "ratios": ratios, "compile_seconds": compiling}


def checked_out(commit: str, stack: contextlib.ExitStack) -> str:
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    archive = subprocess.check_output(["git", "archive", commit, "kerasrl"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"of: {', '.join([*workloads.WORKLOADS, *starts.CASES])}, whole")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--contenders", nargs="+", default=[name for name, _ in CONTENDERS])
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "speed.json")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--whole", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    if args.whole:
        runner = make(args.whole, workloads.PPO)
        assert runner is not None and runner(WHOLE_STEPS) >= WHOLE_STEPS
        return None
    names = args.workloads or [name for name, work in workloads.WORKLOADS.items() if not work.pixels] + ["whole"]
    if unknown := set(names) - {*workloads.WORKLOADS, *starts.CASES, "whole"}:
        parser.error(f"no such workload: {', '.join(unknown)}")

    chosen = [contender for contender in CONTENDERS if contender[0] in args.contenders]
    results = json.loads(args.output.read_text()) if args.output.exists() else {}
    with contextlib.ExitStack() as stack:
        if args.against:
            path = {"PYTHONPATH": checked_out(args.against, stack)}
            chosen = [contender for contender in chosen if contender[0].startswith("kerasrl")]
            chosen += [(f"{name}-before", variables | path) for name, variables in chosen]
        for name in [name for name in names if name in starts.CASES]:
            starts.compare(name, [each for each in chosen if each[0].startswith("kerasrl")], args.repeats)
        names = [name for name in names if name not in starts.CASES]
        servers = [stack.enter_context(launch("--serve", *contender)) for contender in chosen]
        for name in names:
            if name == "whole":
                rounds = [[time_whole(*contender) for contender in chosen] for _ in range(args.repeats)]
            else:
                rounds = [[ask(server, name) for server in servers] for _ in range(1 + args.repeats)][1:]
            results[name] = found = summarize([contender for contender, _ in chosen], rounds)
            if not args.against:
                args.output.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{name}:", ", ".join(f"{contender} {rate:,.0f}" for contender, rate in found["rates"].items()))
            for pair, (median, lowest, highest) in found["ratios"].items():
                print(f"  {pair}: {median} ({lowest} to {highest})")
            print("  seconds to compile:", found["compile_seconds"], flush=True)
    return None


if __name__ == "__main__":
    main()
