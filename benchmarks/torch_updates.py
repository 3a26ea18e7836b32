"""The updates that gpu.py times, in plain PyTorch. Each function returns a cycle, and its count of trained weights."""

import copy
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GAMMA = 0.99
Cycle = tuple[Callable[[], float], int]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, clip: float | None = None) -> None:
    weights = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=weights)
    if clip:
        nn.utils.clip_grad_norm_(weights, clip)
    optimizer.step()


def backward_sum(terms: Tensor, decays: Tensor) -> Tensor:
    sums = torch.zeros(len(terms) + 1, terms.shape[1], device=DEVICE)
    for t in reversed(range(len(terms))):
        sums[t] = terms[t] + decays[t] * sums[t + 1]
    return sums


def actor_critic(
    clipped: bool, image: tuple[int, ...], actions: int, length: int, width: int, passes: int, batch: int
) -> Cycle:
    """PPO if `clipped`, and otherwise IMPALA, on one Nature CNN with both heads."""
    sizes = [(image[-1], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
    layers = [layer for size in sizes for layer in (nn.Conv2d(*size), nn.ReLU())]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, actions + 1)).to(DEVICE)
    optimizer = torch.optim.Adam(net.parameters(), 1e-4)
    rollout = torch.randint(256, ((length + 1) * width, *image), dtype=torch.uint8), torch.randn(length, width)
    rollout += torch.randint(actions, (length * width,)), torch.zeros(length * width)

    def run(frames: Tensor) -> tuple[Categorical, Tensor]:
        output = net(frames.permute(0, 3, 1, 2) / 255)
        return Categorical(logits=output[:, :-1], validate_args=False), output[:, -1]

    def ppo() -> float:
        frames, reward, action, _ = (tensor.to(DEVICE) for tensor in rollout)
        with torch.no_grad():
            policy, value = run(frames)
            before, value = policy.log_prob(torch.cat([action, action[:width]])), value.view(-1, width)
            errors = reward + GAMMA * value[1:] - value[:-1]
            advantage = backward_sum(errors, torch.full_like(errors, GAMMA * 0.95))[:-1].ravel()
            target = advantage + value[:-1].ravel()
        for _ in range(passes):
            for rows in torch.randperm(len(action), device=DEVICE).split(batch):
                policy, value = run(frames[rows])
                ratio, gain = (policy.log_prob(action[rows]) - before[rows]).exp(), advantage[rows]
                gain = (gain - gain.mean()) / (gain.std() + 1e-8)
                loss = -torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain) + 0.5 * (target[rows] - value) ** 2
                descend(optimizer, (loss - 0.01 * policy.entropy()).mean(), 0.5)
        return loss.mean().item()

    def impala() -> float:
        frames, reward, action, before = (tensor.to(DEVICE) for tensor in rollout)
        policy, value = run(frames[:-width])
        log_prob = policy.log_prob(action)
        with torch.no_grad():
            values = torch.cat([value, run(frames[-width:])[1]]).view(-1, width)
            rho, errors = (
                (log_prob - before).exp().clamp(max=1).view(-1, width),
                reward + GAMMA * values[1:] - values[:-1],
            )
            corrections = backward_sum(rho * errors, GAMMA * rho)
            target, advantage = values[:-1] + corrections[:-1], rho * (errors + GAMMA * corrections[1:])
        loss = (-log_prob * advantage.ravel() + 0.5 * (target.ravel() - value) ** 2 - 0.01 * policy.entropy()).mean()
        descend(optimizer, loss, 0.5)
        return loss.item()

    return ppo if clipped else impala, sum(weight.numel() for weight in net.parameters())


def sac(seen: int, taken: int, batch: int, updates: int) -> Cycle:
    def dense(*sizes: int) -> nn.Module:
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1]).to(DEVICE)

    actor, critics = dense(seen, 256, 256, 2 * taken), nn.ModuleList(dense(seen + taken, 256, 256, 1) for _ in range(2))
    targets, log_weight = copy.deepcopy(critics), torch.zeros((), device=DEVICE, requires_grad=True)
    groups = [list(actor.parameters()), list(critics.parameters()), [log_weight]]
    for_actor, for_critics, for_weight = (torch.optim.Adam(group, 1e-3) for group in groups)
    replay = torch.rand(10_000, 2 * seen + taken + 1)

    def soft_value(networks: nn.ModuleList, observation: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = actor(observation).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp(), validate_args=False)
        action = (draw := normal.rsample()).tanh()
        log_prob = (normal.log_prob(draw) - (1 - action**2 + 1e-6).log()).sum(1, keepdim=True)
        lowest = torch.min(*(network(torch.cat([observation, action], 1)) for network in networks))
        return lowest - log_weight.detach().exp() * log_prob, log_prob

    def cycle() -> float:
        for rows in replay[torch.randint(len(replay), (updates, batch))].to(DEVICE):
            pair, reward, following = rows.split([seen + taken, 1, seen], 1)
            with torch.no_grad():
                target = reward + GAMMA * soft_value(targets, following)[0]
            descend(for_critics, sum(((critic(pair) - target) ** 2).mean() for critic in critics))
            value, log_prob = soft_value(critics, pair[:, :seen])
            descend(for_actor, -value.mean())
            descend(for_weight, log_weight * (taken - log_prob.detach().mean()))
            with torch.no_grad():
                for slow, fast in zip(targets.parameters(), critics.parameters()):
                    slow.lerp_(fast, 0.005)
        return value.mean().item()

    return cycle, sum(weight.numel() for group in groups for weight in group)
