import contextlib
import os

import pytest

import kerasrl
from tests.cluster.hosts import HEAD_ADDRESS, isolated_hosts


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Hosts with no route out, and none of the user's Ray settings or token."""
    found = isolated_hosts()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAY_") and name != "RAY_TMPDIR"]:
            patch.delenv(name)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        yield found
    for host in found:
        host.kill()


@pytest.fixture(scope="module")
def head(hosts):
    """A head with token authentication, started as docs/cluster.md says."""
    import ray

    hosts[0].ray("get-auth-token", "--generate")
    hosts[0].start_ray("--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false")
    yield hosts[0]
    ray.shutdown()


@pytest.fixture
def nodes(head, hosts):
    """Two worker nodes. One that an earlier test killed is started again."""
    # In turn: the hosts share one disk, and nodes that start together can fail to come up.
    for node in hosts[1:]:
        if not node.pids():
            node.start_ray(f"--address={HEAD_ADDRESS}", "--num-cpus=1")
    return hosts[1:]


@pytest.fixture
def on_cluster(nodes):
    """Makes a `RayVectorEnv`, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(kerasrl.envs.RayVectorEnv(*arguments, **options))
        )
