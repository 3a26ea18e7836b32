"""Reinforcement learning that feels like Keras."""

from kerasrl import callbacks, envs, networks, ops
from kerasrl._plotting import plot_history
from kerasrl._schedules import BySteps
from kerasrl.agents.a2c import A2C
from kerasrl.agents.agent import Agent
from kerasrl.agents.ddpg import DDPG
from kerasrl.agents.dqn import DQN
from kerasrl.agents.evidence import compare, report
from kerasrl.agents.impala import IMPALA
from kerasrl.agents.iql import IQL
from kerasrl.agents.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from kerasrl.agents.off_policy import OffPolicyAgent
from kerasrl.agents.on_policy import OnPolicyAgent
from kerasrl.agents.ppo import PPO
from kerasrl.agents.sac import SAC
from kerasrl.agents.settings import Scheduled
from kerasrl.agents.td3 import TD3
from kerasrl.agents.team import Team
from kerasrl.envs.games.versus import SelfPlay
from kerasrl.experience.datasets import Dataset
from kerasrl.experience.replay import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from kerasrl.saving.checkpoint import load_agent
from kerasrl.searching.result import SearchResult
from kerasrl.searching.search import search

__version__ = "0.2.0"

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "IMPALA",
    "IQL",
    "PPO",
    "SAC",
    "TD3",
    "Agent",
    "BySteps",
    "Dataset",
    "GaussianNoise",
    "HindsightReplayBuffer",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "OrnsteinUhlenbeckNoise",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "Scheduled",
    "SearchResult",
    "SelfPlay",
    "Team",
    "callbacks",
    "compare",
    "envs",
    "load_agent",
    "networks",
    "ops",
    "plot_history",
    "report",
    "search",
]
