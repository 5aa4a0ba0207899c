"""A sending and a receiving engine in this process."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

import altkv
import faults
import oracle

WAIT = 60


class Pair:
    """Two engines, with a request's tokens in the first and a sentinel in the second."""

    def __init__(self, stack, src, dst, tokens, *, device="cpu", sender=None, receiver=None):
        self.count = tokens
        self.values = oracle.model_values(src, tokens)
        src_device, dst_device = device if isinstance(device, tuple) else (device, device)
        self.src, self.src_blocks = oracle.engine(
            src, tokens, values=self.values, seed=1, device=src_device
        )
        self.dst, self.dst_blocks = oracle.engine(dst, tokens, seed=2, device=dst_device, spare=5)
        self.before = [oracle.contents(cache) for cache in self.dst]
        common = {"model": "m", "staging_bytes": 1 << 16}
        with ThreadPoolExecutor(8) as pool:
            senders = pool.map(lambda c: faults.Sender(c, **common | (sender or {})), self.src)
            receivers = pool.map(
                lambda c: faults.Receiver(c, **common | (receiver or {})), self.dst
            )
            self.senders = [stack.enter_context(s) for s in senders]
            self.receivers = [stack.enter_context(r) for r in receivers]
        self.addresses = [s.address for s in self.senders]

    def offer(self, ticket, **options):
        return [s.offer(ticket, self.src_blocks, self.count, **options) for s in self.senders]

    def receive(self, ticket, tokens=None, **options):
        tokens = range(self.count) if tokens is None else tokens
        return [
            r.receive(ticket, self.addresses, self.dst_blocks, tokens, **options)
            for r in self.receivers
        ]

    def move(self, tokens=None):
        """Transfer, check every byte and that the senders are released, and return the payload."""
        tokens = range(self.count) if tokens is None else tokens
        ticket = secrets.token_hex(8)
        expected = self.expected(tokens)
        leases, received = self.offer(ticket), self.receive(ticket, tokens)
        nbytes = sum(future.result(WAIT) for future in received)
        self.assert_holds(expected)
        assert [lease.result(WAIT) for lease in leases] == [None] * len(leases)
        return nbytes

    def expected(self, tokens):
        wanted = [oracle.with_tokens(c, self.dst_blocks, self.values, tokens) for c in self.dst]
        if tokens and tokens.stop == self.count:
            spec = self.dst[0].spec
            tail = range(self.count, len(self.dst_blocks) * spec.block_size)
            for logical in wanted:
                logical[:, :, oracle.slots_of(spec, self.dst_blocks, tail)] = 0
        return wanted

    def assert_holds(self, expected):
        for cache, logical in zip(self.dst, expected, strict=True):
            oracle.assert_holds(cache, logical)

    def assert_refused(self, futures, match, kind=altkv.AltKVError):
        for future in futures:
            with pytest.raises(kind, match=match):
                future.result(WAIT)
        self.assert_holds(self.before)


def port_of(sender):
    return int(sender.address.rpartition(":")[2])
