"""Checks that a change leaves training as it was: each agent's weights after a short seeded `fit`, bit for bit.

python benchmarks/same_weights.py c1f7333            # the working tree against that commit, on both backends
python benchmarks/same_weights.py c1f7333 ppo dqn    # some cases
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
OFF_POLICY = {"warmup_steps": 64, "batch_size": 16, "updates_per_step": 0.25}
PPO = {"rollout_steps": 128, "batch_size": 48, "update_epochs": 2}
# For each case: the agent, its arguments, and the environment.
CASES: dict[str, tuple[str, dict[str, Any], str]] = {
    "ppo": ("PPO", PPO, "CartPole-v1"),
    "ppo-box": ("PPO", PPO | NORMALIZED | {"target_kl": 0.01}, "Pendulum-v1"),
    "ppo-recurrent": ("PPO", PPO | {"recurrent_units": 4}, "CartPole-v1"),
    "ppo-masks": ("PPO", PPO, "Taxi-v4"),
    "a2c": ("A2C", NORMALIZED, "CartPole-v1"),
    "impala": ("IMPALA", {"unroll_length": 8}, "CartPole-v1"),
    "dqn": ("DQN", OFF_POLICY | {"target_update_period": 10}, "CartPole-v1"),
    "dqn-masks": ("DQN", OFF_POLICY | NORMALIZED | {"dueling": True, "quantiles": 3}, "Taxi-v4"),
    "ddpg": ("DDPG", OFF_POLICY, "Pendulum-v1"),
    "td3": ("TD3", OFF_POLICY | NORMALIZED, "Pendulum-v1"),
    "sac": ("SAC", OFF_POLICY | {"n_step": 2}, "Pendulum-v1"),
}


def digest(case: str) -> str:
    import kerasrl

    name, options, env = CASES[case]
    agent = getattr(kerasrl, name)(seed=0, hidden_units=(16, 16), **options)
    agent.compile()
    agent.fit(env, 512, epochs=2, num_envs=2, max_episode_steps=25, verbose=0)
    assert agent.updates
    return hashlib.sha256(b"".join(weight.tobytes() for weight in agent.get_weights())).hexdigest()


def digests(package_root: Path, backend: str, cases: list[str]) -> dict[str, str]:
    variables = {"PYTHONPATH": str(package_root), "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, __file__, "--print", *cases]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def main() -> int:
    if sys.argv[1:2] == ["--print"]:
        print(json.dumps({case: digest(case) for case in sys.argv[2:]}))
        return 0
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of: {', '.join(CASES)}")
    args = parser.parse_args()
    different = 0
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.commit, "kerasrl"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for backend in ("tensorflow", "jax"):
            theirs, ours = (digests(root, backend, args.cases) for root in (Path(folder), ROOT))
            for case in args.cases:
                print(f"{backend} {case}: {'same' if ours[case] == theirs[case] else 'DIFFERENT'}", flush=True)
                different += ours[case] != theirs[case]
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
