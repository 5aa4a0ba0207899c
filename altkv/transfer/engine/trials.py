"""What `altkv doctor --peer` asks of a decode engine, in `kv_transfer_params`.

It names a request that receives a cache. A failed request has no response to say why in, so it then
sends a second under the same name, and the response to that holds the report.
"""

import msgspec

from altkv.errors import Cause
from altkv.transfer.protocol.health import PeerStatus

TRIAL_KEY = "altkv_doctor"


class RankFailure(msgspec.Struct, frozen=True):
    """Why one of decode's ranks could not receive a request."""

    rank: int
    cause: Cause
    message: str


class TrialReport(msgspec.Struct):
    """How a request's receive went.

    Attributes:
        nbytes, seconds: Over all ranks, and on the slowest.
        peers: For each of decode's ranks, the senders that it knows now.
    """

    nbytes: int = 0
    seconds: float = 0.0
    failures: list[RankFailure] = []
    peers: dict[int, list[PeerStatus]] = {}
