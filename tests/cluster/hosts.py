"""The hosts that `.ci/cluster` makes, and the check that keeps Ray inside them."""

import contextlib
import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

_SUBNET = ipaddress.ip_network("10.77.0.0/24")
_INSIDE = [_SUBNET, *map(ipaddress.ip_network, ["127.0.0.0/8", "::1", "fe80::/64", "ff00::/8"])]
HEAD_ADDRESS = f"{_SUBNET[1]}:6379"


class NotIsolated(RuntimeError):
    pass


@dataclass
class Host:
    namespace: str
    address: str

    def ip(self, *arguments):
        return _output("ip", "-n", self.namespace, *arguments)

    def require_no_route_out(self):
        for family in ("-4", "-6"):
            for route in json.loads(self.ip("-json", family, "route", "show", "table", "all") or "[]"):
                if not _stays_inside(route):
                    raise NotIsolated(f"Ray contacts metadata addresses, and {self.namespace} has a route out: {route}")

    def python(self, *arguments, **environment):
        """Runs Python on this host, and returns its exit code and what it printed. All of Ray starts here."""
        self.require_no_route_out()
        command = ["ip", "netns", "exec", self.namespace, sys.executable, *arguments]
        # A file, since the daemons that `ray start` leaves would hold a pipe open.
        with tempfile.TemporaryFile("w+") as log:
            code = subprocess.call(command, stdout=log, stderr=log, env=os.environ | environment, timeout=120)
            log.seek(0)
            return code, log.read()

    def ray(self, *arguments):
        code, printed = self.python("-m", "ray.scripts.scripts", *arguments)
        assert code == 0, printed

    def start_ray(self, *options):
        self.ray("start", f"--node-ip-address={self.address}", "--object-store-memory=100000000", *options)

    def pids(self):
        return set(map(int, _output("ip", "netns", "pids", self.namespace).split())) - {os.getpid()}

    def kill(self):
        """Ends every process on this host but the tests themselves."""
        # The head's list includes the `ip` that made it, which is gone by now.
        while pids := [pid for pid in self.pids() if os.path.exists(f"/proc/{pid}")]:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)


def isolated_hosts():
    """The head, on which this process runs, and the two other nodes."""
    names = os.environ.get("KERASRL_TEST_HOSTS", "").split()
    if not names or _output("ip", "netns", "identify").strip() != names[0]:
        raise NotIsolated("Ray contacts metadata addresses, so it needs hosts with no route out. Run .ci/cluster.")
    hosts = [Host(name, str(_SUBNET[number])) for number, name in enumerate(names, 1)]
    for host in hosts:
        host.require_no_route_out()
    return hosts


def _stays_inside(route):
    if route["dst"] == "default" or route.keys() & {"gateway", "via", "nexthops"}:
        return False
    target = ipaddress.ip_network(route["dst"])
    return any(target.version == inside.version and target.subnet_of(inside) for inside in _INSIDE)


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
