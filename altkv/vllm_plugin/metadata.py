"""What passes between an engine's scheduler and its workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.transfer.engine.adapters import Adapter
from altkv.transfer.engine.rank import Outcome
from altkv.transfer.engine.tickets import SignedTicket
from altkv.transfer.engine.trials import RankFailure
from altkv.transfer.protocol.health import PeerStatus


@dataclass
class RankAddress(KVConnectorHandshakeMetadata):
    """Where a rank's sender listens. Each worker tells the scheduler once."""

    address: str


@dataclass
class Send:
    """An offer of a request's first `num_tokens`.

    Attributes:
        digest: What its cache is computed from. A worker adds the contents of `adapter`.
        blocks: A table for each of vLLM's cache groups.
        first_step: The step from which it was computed, so that a worker can tell whether its
            adapter was replaced meanwhile.
    """

    request_id: str
    ticket: str
    digest: Identity
    blocks: list[list[int]]
    num_tokens: int
    adapter: Adapter | None = None
    first_step: int = 0


@dataclass
class Begin:
    """The start of a stream of a request's `num_tokens`, whose cache is computed from `digest`."""

    request_id: str
    ticket: str
    digest: Identity
    num_tokens: int


@dataclass
class Publication:
    """A stream's tokens from `start` to `stop`, which are final once this step has computed them.

    Attributes:
        blocks: A table for each of vLLM's cache groups.
        is_last: Whether `stop` is the stream's end.
    """

    ticket: str
    blocks: list[list[int]]
    start: int
    stop: int
    is_last: bool


@dataclass
class Receive:
    """A fetch of a request's `tokens`.

    Attributes:
        signed: Its ticket, or what is wrong with that. Only a worker can fail a load.
        digest: What its cache must be computed from. A worker adds the contents of `adapter`.
        blocks: A table for each of vLLM's cache groups.
    """

    request_id: str
    signed: SignedTicket | AltKVError
    digest: Identity
    blocks: list[list[int]]
    tokens: range
    adapter: Adapter | None = None


@dataclass
class StepCommands(KVConnectorMetadata):
    """From the scheduler to every worker, once a step.

    Attributes:
        previews: Offers to make after this step's forward pass.
        withdrawals: The tickets of previews that no longer hold.
        sends: Offers to report on, and to make unless they were previewed.
        begins: Streams to start, and to report on.
        publications: What this step makes final of each stream.
        cancellations: The tickets of streams and sends that are to end now.
        preemptions: Those of streams that are to end now, and to begin again under another.
        aborts: Receives under way, whose requests have ended.
        holds: Leases to renew. A receive or a release ends each hold.
        releases: Tickets that will not be received.
        edits_blocks: Whether work that is queued on the GPU may touch a receive's blocks.
        idle: Whether the engine has nothing to compute.
        step: The step's number, from 0.
    """

    previews: list[Send] = field(default_factory=list)
    withdrawals: list[str] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)
    begins: list[Begin] = field(default_factory=list)
    publications: list[Publication] = field(default_factory=list)
    cancellations: list[str] = field(default_factory=list)
    preemptions: list[str] = field(default_factory=list)
    aborts: list[SignedTicket] = field(default_factory=list)
    holds: list[SignedTicket] = field(default_factory=list)
    receives: list[Receive] = field(default_factory=list)
    releases: list[SignedTicket] = field(default_factory=list)
    edits_blocks: bool = True
    idle: bool = False
    step: int = 0


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):
    """From the workers to the scheduler: what has happened since the last one.

    Attributes:
        sends: A request's id and outcome, for each rank on which its offer has ended.
        receives: Likewise for its receive.
        streams: A ticket and an outcome, for each rank on which its stream has ended.
        staging: A rank, its bytes of staging in use, and their peak.
        peers: A rank and all of its peers, if they have changed.
        failures: A request's id and the reason, for each rank on which its receive has failed.
    """

    sends: list[tuple[str, Outcome]] = field(default_factory=list)
    receives: list[tuple[str, Outcome]] = field(default_factory=list)
    sent_bytes: int = 0
    staging: list[tuple[int, int, int]] = field(default_factory=list)
    streams: list[tuple[str, Outcome]] = field(default_factory=list)
    peers: list[tuple[int, tuple[PeerStatus, ...]]] = field(default_factory=list)
    failures: list[tuple[str, RankFailure]] = field(default_factory=list)

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        """Return the report of both ranks."""
        return WorkerReport(
            self.sends + other.sends,
            self.receives + other.receives,
            self.sent_bytes + other.sent_bytes,
            self.staging + other.staging,
            self.streams + other.streams,
            self.peers + other.peers,
            self.failures + other.failures,
        )
