"""Two hosts on one machine: network namespaces with a link between them. It needs no privileges.

`python -m namespaces PID MODULE ARGUMENTS...` runs a module on the host that the process is on.
"""

import contextlib
import ctypes
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

from pyroute2 import IPRoute

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
HOSTS = {"prefill": "192.0.2.1", "decode": "192.0.2.2"}  # reserved for documentation

libc = ctypes.CDLL(None, use_errno=True)


def become_a_host():
    assert libc.unshare(CLONE_NEWNS | CLONE_NEWNET) == 0
    subprocess.run(["mount", "-t", "sysfs", "sysfs", "/sys"], check=True)  # UCX looks there


def bring_up(name):
    with IPRoute() as ip:
        (index,) = ip.link_lookup(ifname=name)
        ip.link("set", index=index, state="up")
        ip.addr("add", index=index, address=HOSTS[name], prefixlen=24)
        while ip.get_links(index)[0].get("operstate") != "UP":
            time.sleep(0.01)


@contextlib.contextmanager
def linked_hosts():
    """Give the id of a process on each of `HOSTS`, by name."""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c"]
    command.append("import namespaces; namespaces.keep_hosts()")
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as keeper:
        lines = [keeper.stdout.readline().split() for _ in HOSTS]
        yield {name: int(pid) for name, pid in lines}


def keep_hosts():
    """Fork a process for each end of a cable, which lasts until standard input closes."""
    with IPRoute() as ip:
        ip.link("add", ifname="prefill", kind="veth", peer="decode")
    for name in HOSTS:
        if not os.fork():
            outside = os.open("/proc/self/ns/net", os.O_RDONLY)
            become_a_host()
            inside = os.open("/proc/self/ns/net", os.O_RDONLY)
            assert libc.setns(outside, 0) == 0
            with IPRoute() as ip:
                ip.link("set", index=ip.link_lookup(ifname=name)[0], net_ns_fd=inside)
            assert libc.setns(inside, 0) == 0
            with IPRoute() as ip:
                ip.link("set", index=ip.link_lookup(ifname="lo")[0], state="up")
            bring_up(name)
            os.write(1, f"{name} {os.getpid()}\n".encode())
            sys.stdin.read()
            os._exit(0)
    for _ in HOSTS:
        os.wait()


def join(pid):
    folder = os.getcwd()
    for file in [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net", "mnt")]:
        assert libc.setns(file, 0) == 0, os.strerror(ctypes.get_errno())
        os.close(file)
    os.chdir(folder)


if __name__ == "__main__":
    join(sys.argv[1])
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
