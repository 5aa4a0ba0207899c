"""What passes between an engine's scheduler and its workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from altkv.errors import AltKVError
from altkv.transfer.engine.rank import Outcome
from altkv.transfer.engine.tickets import SignedTicket


@dataclass
class RankAddress(KVConnectorHandshakeMetadata):
    address: str


@dataclass
class Send:
    request_id: str
    ticket: str
    digest: str
    blocks: list[list[int]]  # a table for each of vLLM's cache groups
    num_tokens: int


@dataclass
class Receive:
    request_id: str
    remote: SignedTicket | AltKVError  # only a worker can tell vLLM that a load has failed
    digest: str
    blocks: list[list[int]]  # a table for each of vLLM's cache groups
    tokens: range


@dataclass
class StepCommands(KVConnectorMetadata):
    """From the scheduler to every worker, once a step. A receive or a release ends each hold."""

    previews: list[Send] = field(default_factory=list)  # to offer after this step's forward pass
    withdrawals: list[str] = field(default_factory=list)  # the tickets of previews
    sends: list[Send] = field(default_factory=list)  # to report on, and offer unless previewed
    aborts: list[SignedTicket] = field(default_factory=list)
    holds: list[SignedTicket] = field(default_factory=list)
    receives: list[Receive] = field(default_factory=list)
    releases: list[SignedTicket] = field(default_factory=list)
    edits_blocks: bool = True  # whether work that is queued on the GPU may touch a receive's blocks
    idle: bool = False  # whether the engine has nothing to compute


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):
    """From the workers to the scheduler: what has happened since the last one."""

    sends: list[tuple[str, Outcome]] = field(default_factory=list)
    receives: list[tuple[str, Outcome]] = field(default_factory=list)
    sent_bytes: int = 0
    staging: list[tuple[int, int, int]] = field(default_factory=list)  # rank, in use, peak

    def aggregate(self, other: "WorkerReport") -> "WorkerReport":
        return WorkerReport(
            self.sends + other.sends,
            self.receives + other.receives,
            self.sent_bytes + other.sent_bytes,
            self.staging + other.staging,
        )
