"""What a receiver rank and a sender rank say to each other.

receiver                      sender
Knock                  ->
                       <-     Challenge or Refused        once for each connection
Answer, Hello          ->
                       <-     Welcome or Refused
Open                   ->
                       <-     Ready or Failed             once for each request
                       <-     Published                   as a stream's watermarks rise
Pull                   ->
                       <-     Pushed, Declined or Failed  once for each chunk
Close                  ->
Release                ->                                 once for each ticket
Renew                  ->
                       <-     Busy                        while the receiver waits

`Open` and `Pull` are questions, and their numbers only ever rise. A `Pull` gets one answer. So does
an `Open`, but a `Failed` follows its `Ready` if the lease ends. A `Pull` may follow its `Open` at
once. Unless the whole request can be served then, that `Pull` is declined, or for an older receiver
left to wait. Once a sender has said that a stream is `ending`, a `Pull` may also ask for what is
not yet final, and then waits until it is.

These structs are the wire format: class names are its tags, and field names its keys. None of them
is a public class, so that the API can change while they do not. A peer drops a field that it does
not know without a word, and hangs up on a message that it does not know. So whatever is added
belongs to a feature, is left out when empty, and counts only if `Hello` and `Welcome` both list
that feature.
"""

from typing import Annotated, Self, TypeAlias

import msgspec

from altkv.core.identity import MAX_FACT_LENGTH, MAX_FACTS
from altkv.core.validate import plain_text
from altkv.errors import AltKVError, Cause, TransferError
from altkv.transfer.protocol.limits import MAX_BUNDLED, MAX_NAME, MAX_REASON, MAX_RENEWALS

IDENTITY = "identity"  # `facts` in Hello, Welcome and Open
ROTATION = "rotation"  # every replica of a head can be asked for it
SCALES = "scales"  # `scales` in Ready
GPU_EXPORT = "gpu-export"  # `export` in StagingInfo
# `watermarks` and `ending` in Ready, Published, `layers` and `early` in Pull, Declined, and the
# cause "preempted"
STREAM = "stream"
KINDS = "kinds"  # a SpecRecord's fields that have defaults, and dtypes beyond `FIRST_DTYPES`
HOST_STAGING = "host-staging"  # `host` in StagingInfo, `to_host` in Welcome
BUNDLES = "bundles"  # `bundle` in Pull
FEATURES = frozenset({IDENTITY, ROTATION, SCALES, GPU_EXPORT, STREAM, KINDS, HOST_STAGING, BUNDLES})

# Those that every peer knows.
FIRST_DTYPES = frozenset(
    {
        "float32",
        "float16",
        "bfloat16",
        "fp8_e4m3",
        "fp8_e5m2",
        "int8_per_token_head",
        "fp8_per_token_head",
        "fp8_ds_mla",
    }
)

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Name: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
Reason: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_REASON)]
FactText: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_FACT_LENGTH)]
Facts: TypeAlias = Annotated[dict[FactText, FactText], msgspec.Meta(max_length=MAX_FACTS)]

# For each chunk format, for each of its layers. None means that all of the request is final.
Watermarks: TypeAlias = list[list[Count]] | None


class OpaqueRecord(msgspec.Struct, frozen=True):
    """An `OpaquePages`."""

    tokens: int | None
    facts: Facts
    prefix_cached: bool


class SpecRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A `CacheSpec`. Every peer knows the fields that have no default."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    layout: str
    block_size: int
    tp: int
    v_head_dim: int | None
    layer_names: tuple[str, ...] | None
    kernel_block: int | None
    window: int | None
    pp: int
    stages: tuple[int, ...] | None
    dcp: int
    interleave: int
    draft_layers: tuple[str, ...]
    attention_chunk: int | None = None
    tokens_per_slot: int = 1
    opaque: OpaqueRecord | None = None


class SectionRecord(msgspec.Struct, frozen=True):
    spec: SpecRecord
    group: int
    state: bool


class RankRecord(msgspec.Struct, frozen=True):
    """A `RankInfo`, with the fields that version 1 has."""

    model: str
    sections: tuple[SectionRecord, ...]
    rank: Count
    scales: tuple[bytes, ...]
    staging_bytes: Count
    checksum: bool


class GpuExport(msgspec.Struct, frozen=True):
    """The CUDA allocation that holds a receiver's staging, and the process that owns it."""

    ipc_handle: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]
    base: Count
    size: Count
    pid: Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
    pid_namespace: Name  # differs between hosts too


class HostTarget(msgspec.Struct, frozen=True):
    nixl_metadata: bytes
    address: Count


class HostStaging(msgspec.Struct, frozen=True):
    """A copy of a receiver's staging in host memory, with an agent for each connection to it."""

    targets: Annotated[tuple[HostTarget, ...], msgspec.Meta(min_length=1, max_length=64)]
    required: bool  # if not, a sender that can map the receiver's GPU passes it over


class StagingInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to WRITE to a receiver's staging."""

    nixl_metadata: bytes
    address: Count
    gpu: Count | None  # the device's index, or None for host memory
    export: GpuExport | None = None
    host: HostStaging | None = None


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Knock(_Message, frozen=True):
    nonce: bytes


class Challenge(_Message, frozen=True):
    """The sender proves itself first, so a stranger never learns where to write."""

    nonce: bytes
    proof: bytes


class Answer(_Message, frozen=True):
    proof: bytes


class Hello(_Message, frozen=True, omit_defaults=True):
    side: RankRecord
    staging: StagingInfo
    features: tuple[Name, ...] = ()
    facts: Facts = msgspec.field(default_factory=dict)  # of the model


class Welcome(_Message, frozen=True, omit_defaults=True):
    """`features` are those of the `Hello` that this sender has too."""

    side: RankRecord
    lease_seconds: Annotated[float, msgspec.Meta(gt=0)]
    instance: Name = ""  # differs after a restart
    features: tuple[Name, ...] = ()
    facts: Facts = msgspec.field(default_factory=dict)  # of the model
    to_host: bool = False  # whether this sender writes to the host staging that it was offered


class Refused(_Message, frozen=True):
    cause: Cause
    reason: Reason

    @classmethod
    def of(cls, error: AltKVError) -> Self:
        return cls(error.cause, str(error)[:MAX_REASON])

    @property
    def error(self) -> AltKVError:
        kind = AltKVError if self.cause in ("refused", "denied") else TransferError
        return kind(self.reason, cause=self.cause)


class Open(_Message, frozen=True, omit_defaults=True):
    """Ask for a ticket's tokens from `start` to `stop`. `number` then names the request."""

    number: Count
    ticket: Name
    digest: Name
    start: Count
    stop: Count
    facts: Facts = msgspec.field(default_factory=dict)  # of the prompt


class Ready(_Message, frozen=True, omit_defaults=True):
    number: Count
    num_tokens: Count  # in the whole offer
    scales: tuple[bytes, ...] = ()  # the offer's, if they are not those of the `Welcome`
    watermarks: Watermarks = None
    ending: bool = False  # as in `Published`


class Published(_Message, frozen=True, omit_defaults=True):
    """More of a request is final, or soon will be. Only what is below the watermarks is sent."""

    number: Count
    watermarks: Watermarks
    ending: bool = False  # whether the rest is about to follow, and may be pulled ahead


class Pull(_Message, frozen=True, omit_defaults=True):
    """Grant an extent of staging for one chunk. It begins `position` tokens into the staging.

    `start` and `stop` count only the tokens that go in its format, which under DCP are not all.

    For a bundle, `position` counts bytes and the tokens are 0 to 1. Each member is a format's
    number, and the start and stop of a band of its layers.
    """

    number: Count
    request: Count
    position: Count
    start: Count
    stop: Count
    format_number: Count = msgspec.field(default=0, name="wire")
    layers: tuple[Count, Count] | None = None  # a band's start and stop among the format's layers
    early: bool = False  # whether it was sent before the `Ready` was heard
    bundle: Annotated[
        tuple[tuple[Count, Count, Count], ...], msgspec.Meta(max_length=MAX_BUNDLED)
    ] = ()


class Declined(_Message, frozen=True):
    """An early `Pull` came too soon. Its extent will not be written, and the request goes on."""

    number: Count


class Pushed(_Message, frozen=True):
    """The WRITE to the extent has completed."""

    number: Count
    checksum: Annotated[int, msgspec.Meta(ge=0)]


class Failed(_Message, frozen=True):
    """A request has failed. In answer to a `Pull`, no write to its extent can still land."""

    number: Count
    cause: Cause
    reason: Reason

    @classmethod
    def of(cls, number: int, error: AltKVError, features: frozenset[str]) -> Self:
        """Tell of an error, with a cause that a peer with these features knows."""
        is_unknown = error.cause == "preempted" and STREAM not in features
        return cls(number, "aborted" if is_unknown else error.cause, str(error))


class Close(_Message, frozen=True):
    request: Count


class Release(_Message, frozen=True):
    """This rank is done with the ticket, whether it succeeded, failed or never opened it."""

    ticket: Name


class Renew(_Message, frozen=True):
    tickets: Annotated[list[Name], msgspec.Meta(max_length=MAX_RENEWALS)]


class Busy(_Message, frozen=True):
    """The questions that the sender still means to answer."""

    numbers: list[Count]


class Envelope(_Message, frozen=True):
    """For a service that admits its peers as a sender does. No sender or receiver uses it."""

    body: bytes


_Greeting: TypeAlias = Knock | Challenge | Answer | Hello | Welcome | Refused
_Question: TypeAlias = Open | Pull
_Reply: TypeAlias = Ready | Published | Pushed | Declined | Failed | Busy
Message: TypeAlias = _Greeting | _Question | _Reply | Close | Release | Renew | Envelope


def broken(how: str) -> AltKVError:
    """Return the error for a peer that broke the protocol. `how` follows "the peer"."""
    return AltKVError(f"the peer {how}", cause="protocol")


def unexpected(message: Message) -> AltKVError:
    """Return the error for a message that is out of turn."""
    return broken(f"sent an unexpected {type(message).__name__}")


def check_name(name: str, value: str) -> str:
    """Return a ticket or digest as a message can carry it, or refuse it."""
    if not (isinstance(value, str) and len(value) <= MAX_NAME and value.isprintable()):
        raise AltKVError(
            f"{name} must be printable text of at most {MAX_NAME} characters, not {value!r:.80}"
        )
    return plain_text(name, value)
