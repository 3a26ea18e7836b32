"""Kills a training script at random moments, and checks that each restart loses at most the epoch in progress.

Epochs are short and checkpoints large, so that many kills land in the middle of a save.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS_PER_EPOCH = 512


def train(folder: Path) -> None:
    import keras

    import kerasrl

    agent = kerasrl.DQN(
        replay=kerasrl.PrioritizedReplayBuffer(20_000), warmup_steps=256, updates_per_step=1 / 16, seed=0
    )
    agent.compile(jit_compile=False)

    def report(epoch: int, logs: object) -> None:
        print(epoch, agent.steps, len(agent.replay), int(agent.optimizer.iterations), flush=True)

    callbacks = [
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.ModelCheckpoint(folder / "last.keras"),
        keras.callbacks.LambdaCallback(on_epoch_begin=report),
    ]
    if (folder / "last.keras").exists():
        assert kerasrl.load_agent(folder / "last.keras").steps % STEPS_PER_EPOCH == 0
    agent.fit("CartPole-v1", epochs=10**6, steps_per_epoch=STEPS_PER_EPOCH, callbacks=callbacks, verbose=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.train)
    reached, mid_save = 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for kill in range(args.kills + 1):
            command = [sys.executable, __file__, "--train", folder]
            started = time.time()
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                assert process.stdout is not None
                # The first epoch is mostly compilation, so most kills wait for a later one.
                lines = [process.stdout.readline() for _ in range(random.randint(1, 4))]
                time.sleep(random.uniform(0, 1))
                process.kill()
                lines += process.stdout.readlines()
            assert all(lines), f"Restart {kill} failed."
            epoch, steps, held, updates = map(int, lines[0].split())
            assert reached <= epoch <= reached + 1, f"Epoch {reached} had begun, but restart {kill} is at {epoch}."
            assert (steps, held) == (epoch * STEPS_PER_EPOCH, min(steps, 20_000))
            assert updates == max(steps - 256, 0) // 16, "The warm-up ran again, or the optimizer was reset."
            reached = int(lines[-1].split()[0])
            unfinished = any(path.stat().st_mtime > started for path in Path(folder).rglob("*.partial"))
            mid_save += kill < args.kills and unfinished
    print(f"{args.kills} kills, {mid_save} with a save unfinished. Each restart resumed at the epoch in progress.")
    print(f"The run reached epoch {reached}.")
    return None


if __name__ == "__main__":
    main()
