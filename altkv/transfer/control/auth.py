"""Who may be a peer: a list of networks, and a secret that both sides prove without sending it."""

import hmac
import ipaddress
from collections.abc import Sequence
from pathlib import Path

import msgspec

from altkv.errors import AltKVError
from altkv.transfer.control.secret import Secrets


class Admission:
    """An endpoint's rules for its peers. Any thread may use it.

    Args:
        secret: As `Secrets` takes it.

    Raises:
        AltKVError: The secret is too short, or `allowed_peers` is not a list of IP networks.
    """

    def __init__(self, secret: str | Path | None, allowed_peers: Sequence[str] | None) -> None:
        self._secrets = Secrets(secret)
        self._networks = None if allowed_peers is None else _networks(allowed_peers)

    def check_peer(self, ip: str) -> None:
        """Raise `AltKVError` unless `ip` is among the allowed peers."""
        if self._networks is not None and not any(
            ipaddress.ip_address(ip) in network for network in self._networks
        ):
            raise AltKVError(f"{ip} is not in allowed_peers", cause="denied")

    def prove(self, *facts: object) -> bytes:
        """Vouch for `facts`. With no secret the proof is empty."""
        keys = self._secrets.current()
        body = msgspec.msgpack.encode(facts)
        return hmac.digest(keys[0], body, "sha256") if keys else b""

    def verify(self, who: str, proof: bytes, *facts: object) -> None:
        """Raise `AltKVError`, naming `who`, unless `proof` vouches for `facts`."""
        keys = self._secrets.current()
        body = msgspec.msgpack.encode(facts)
        accepted = [hmac.digest(key, body, "sha256") for key in keys] or [b""]
        if any(hmac.compare_digest(proof, each) for each in accepted):
            return
        if not keys:
            problem = "has a secret and this side has none"
        else:
            problem = "does not prove this side's secret" if proof else "has no secret"
        raise AltKVError(f"{who} {problem}: give every engine the same secret", cause="denied")


def _networks(peers: Sequence[str]) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        if not (isinstance(peers, list | tuple) and peers and all(type(p) is str for p in peers)):
            raise ValueError(f"not {peers!r:.80}")
        return [ipaddress.ip_network(peer) for peer in peers]
    except ValueError as error:
        raise AltKVError(
            f"allowed_peers must list IP addresses or networks, such as ['10.0.0.0/24']: {error}"
        ) from None
