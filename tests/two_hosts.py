"""A transfer between two network namespaces, whose link is then cut and mended.

Run it under `unshare --map-root-user --net`, which needs no privileges.
"""

import os

from namespaces import HOSTS, become_a_host, bring_up
from pyroute2 import IPRoute

import ranks


def plug(name):
    def prepare(rank):
        rank.ask("run", become_a_host)
        with IPRoute() as ip:
            ip.link("set", index=ip.link_lookup(ifname=name)[0], net_ns_pid=rank.process.pid)
        rank.ask("run", bring_up, name)

    return prepare


def main():
    os.environ.update(UCX_TLS="tcp")
    os.environ.pop("UCX_NET_DEVICES", None)
    # A switch in between, so that neither host can tell that the link is down.
    with IPRoute() as ip:
        ip.link("add", ifname="switch", kind="bridge")
        (switch,) = ip.link_lookup(ifname="switch")
        for name in HOSTS:
            ip.link("add", ifname=f"to-{name}", kind="veth", peer=name)
            ip.link("set", index=ip.link_lookup(ifname=f"to-{name}")[0], master=switch, state="up")

        def connect(state):
            ip.link("set", index=switch, state=state)

        connect("up")
        run(connect)


def run(connect):
    guarded = {"timeout_seconds": 2, "secret": "s" * 16, "allowed_peers": ["192.0.2.0/24"]}
    sending = {"host": HOSTS["prefill"], "lease_seconds": 2, "prepare": plug("prefill")}
    prefill = ranks.Engine("Sender", ranks.spec(), **sending, **guarded)
    receiving = {"allow_remote": True, "prepare": plug("decode")}
    decode = ranks.Engine("Receiver", ranks.spec(layout="NHD"), **receiving, **guarded)
    try:
        assert ranks.move(prefill, decode, "across", 600) == 600 * ranks.TOKEN_BYTES

        prefill.ask("before_write", "freeze", skip=5)
        prefill.ask("offer", "cut", 600)
        decode.ask("receive", "cut", prefill.addresses, 600)
        prefill.ranks[0].wait_until_frozen()
        connect("down")
        prefill.ranks[0].process.resume()
        assert decode.ends("cut") == {"timeout"}
        assert prefill.ends("cut") == {"expired"}
        assert decode.ask("staging_used") != [0]
        decode.ask("receive", "while it is down", prefill.addresses, 10)
        assert decode.ends("while it is down") <= {"timeout", "disconnected"}

        connect("up")
        for engine in (prefill, decode):
            engine.assert_nothing_leaks()
        ranks.move(prefill, decode, "mended", 600)
    finally:
        prefill.kill()
        decode.kill()
    print("the link was cut and mended")
