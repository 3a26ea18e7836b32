"""Pools without an agent, which keeps these tests quick."""

import numpy as np

from kerasrl.envs.open import open_pool


def opened(env, **options):
    return open_pool(env, (None, None), **options)


def advance(pool):
    actions = pool.spec.actions
    pool.send(slice(None), pool.spec.actions.to_env(np.zeros((pool.num_envs, *actions.shape), actions.dtype)))
    return pool.recv()


def play(env, steps=8, use_masks=True, **options):
    """The rewards of the first environment's transitions, and the final observations of its episodes."""
    rewards, finals = [], []
    with opened(env, **options) as pool:
        pool.use_masks = use_masks
        pool.reset(0)
        for _ in range(steps):
            step = advance(pool)
            if step.valid is None or step.valid[0]:
                rewards.append(step.reward[0])
            finals += [end.observation.leaves[0][0].tolist() for end in step.ends if end.row == 0]
    return rewards, finals
