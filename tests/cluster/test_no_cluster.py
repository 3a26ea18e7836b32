import sys

import gymnasium
import pytest

import kerasrl
from tests.cluster.hosts import NotIsolated, isolated_hosts

pytestmark = pytest.mark.ray

NO_CLUSTER = """
import sys, kerasrl
assert "ray" not in sys.modules
kerasrl.envs.RayVectorEnv("CartPole-v1", num_envs=2)
"""


def test_no_cluster_is_an_error_and_none_is_started(hosts, tmp_path):
    # A fresh folder, where no earlier cluster has left its address.
    code, printed = hosts[1].python("-c", NO_CLUSTER, RAY_TMPDIR=str(tmp_path))
    assert code == 1
    assert "ConnectionError" in printed
    assert "Run `ray start --head`" in printed
    assert not hosts[1].pids()


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"RayVectorEnv needs `ray`.*\[ray\]"):
        kerasrl.envs.RayVectorEnv("CartPole-v1", num_envs=2)


def test_bad_arguments_are_refused_before_ray_is_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(TypeError, match="a function that makes an environment"):
        kerasrl.envs.RayVectorEnv(gymnasium.make("CartPole-v1"), num_envs=2)
    with pytest.raises(ValueError, match="`workers` to be a whole number of at least 1"):
        kerasrl.envs.RayVectorEnv("CartPole-v1", num_envs=2, workers=0)


@pytest.mark.parametrize("route", [["-4", "default"], ["-6", "default"], ["-4", "198.51.100.0/24"]])
def test_nothing_runs_on_a_host_with_a_route_out(hosts, route, tmp_path):
    # The route leads to the head, and no further.
    hosts[1].ip(route[0], "route", "add", route[1], "dev", "eth0")
    try:
        with pytest.raises(NotIsolated, match="has a route out"):
            isolated_hosts()
        with pytest.raises(NotIsolated, match="has a route out"):
            hosts[1].python("-c", f"open({str(tmp_path / 'ran')!r}, 'w')")
    finally:
        hosts[1].ip(route[0], "route", "delete", route[1], "dev", "eth0")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("names", ["", "another-head another-node"])
def test_the_tests_refuse_to_run_outside_their_hosts(monkeypatch, names):
    monkeypatch.setenv("KERASRL_TEST_HOSTS", names)
    with pytest.raises(NotIsolated, match=r"Run \.ci/cluster"):
        isolated_hosts()
