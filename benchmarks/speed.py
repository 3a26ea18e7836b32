"""Steps a second through `fit`, beside Stable-Baselines3 and SBX.

    pip install ".[benchmarks]"
    python benchmarks/speed.py                  # every workload but Atari
    python benchmarks/speed.py ppo-atari whole  # some; "whole" times a process from start to exit

Each library lives in a process of its own, once with all threads and once with one. They take turns, so
only one runs at a time. A figure is the median of the repeats, at the peer's better thread setting.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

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
    ("limit", {}),
]
PEERS = ("stable_baselines3", "sbx")
WHOLE_STEPS = 200_000
RUN_SECONDS = 1.0


def make(contender: str, work: workloads.Workload) -> workloads.Runner | None:
    if contender in PEERS:
        # Or their optional logger would load TensorFlow, which their users need not have.
        sys.modules["tensorboard"] = None  # type: ignore[assignment]
        return workloads.make_peer(importlib.import_module(contender), work)
    return workloads.make_limit(work) if contender == "limit" else workloads.make_kerasrl(work)


def serve(contender: str) -> None:
    """Answers each workload's name on stdin with a rate. The first request warms it up, and sizes the runs."""
    current, runner, steps = None, None, 0
    for name in map(str.strip, sys.stdin):
        work = workloads.WORKLOADS[name]
        with contextlib.redirect_stdout(sys.stderr):
            if name != current:
                current, runner, steps = name, make(contender, work), work.steps
                if runner:
                    runner(steps)
            start = time.perf_counter()
            rate = runner(steps) / (time.perf_counter() - start) if runner else 0
            steps = max(round(rate * RUN_SECONDS), work.steps)
        print(rate, flush=True)


def launch(mode: str, contender: str, variables: dict[str, str]) -> subprocess.Popen[str]:
    pipe, quiet = subprocess.PIPE, {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, __file__, mode, contender]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | quiet | variables)


def ask(process: subprocess.Popen[str], name: str) -> float:
    assert process.stdin is not None and process.stdout is not None
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def time_whole(contender: str, variables: dict[str, str]) -> float:
    if contender == "limit":
        return 0
    start = time.perf_counter()
    with launch("--whole", contender, variables) as process:
        process.communicate()
    assert process.returncode == 0
    return WHOLE_STEPS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"of: {', '.join(workloads.WORKLOADS)}, whole")
    parser.add_argument("--repeats", type=int, default=3)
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
    if unknown := set(names) - {*workloads.WORKLOADS, "whole"}:
        parser.error(f"no such workload: {', '.join(unknown)}")

    chosen = [contender for contender in CONTENDERS if contender[0] in args.contenders]
    results = json.loads(args.output.read_text()) if args.output.exists() else {}
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(launch("--serve", *contender)) for contender in chosen]
        for name in names:
            if name == "whole":
                runs = [[time_whole(*contender) for contender in chosen] for _ in range(args.repeats)]
            else:
                runs = [[ask(server, name) for server in servers] for _ in range(1 + args.repeats)][1:]
            rates: dict[str, float] = {}
            for (contender, _), own in zip(chosen, zip(*runs)):
                rates[contender] = max(rates.get(contender, 0), round(statistics.median(own), 1))
            results[name] = {contender: rate for contender, rate in rates.items() if rate}
            args.output.write_text(json.dumps(results, indent=1) + "\n")
            peer = max(rates.get(peer, 0) for peer in PEERS)
            ratios = {ours: f" ({rate / peer:.2f}x)" for ours, rate in rates.items() if peer and "kerasrl" in ours}
            print(
                f"{name}:", ", ".join(f"{c} {r:,.0f}{ratios.get(c, '')}" for c, r in results[name].items()), flush=True
            )
    return None


if __name__ == "__main__":
    main()
