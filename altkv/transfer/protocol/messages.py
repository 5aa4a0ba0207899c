"""What a receiver rank and a sender rank say to each other, and how it is framed.

receiver                      sender
Knock                  ->
                       <-     Challenge or Refused        once for each connection
Answer, Hello          ->
                       <-     Welcome or Refused
Open                   ->
                       <-     Ready or Failed             once for each request
Pull                   ->
                       <-     Pushed or Failed            once for each chunk
Close                  ->
Release                ->                                 once for each ticket
Renew                  ->
                       <-     Busy                        while the receiver waits

`Open` and `Pull` are questions. Their numbers only ever rise, and each gets one answer. A `Pull`
may follow its `Open` at once, but is not answered before that.
"""

import struct
import zlib
from typing import Annotated, Self, TypeAlias

import msgspec

from altkv.core.groups import Sections, check_sections
from altkv.core.spec import CacheSpec
from altkv.core.validate import plain_text
from altkv.errors import AltKVError, Cause, TransferError
from altkv.transfer.protocol.limits import MAX_MESSAGE_BYTES, MAX_NAME, MAX_REASON, MAX_RENEWALS

PROTOCOL_VERSION = 1

_MAGIC = b"AKV"
_HEADER = struct.Struct("!3sBI")  # magic, protocol version, length of the msgpack body
_TRAILER = struct.Struct("!I")  # the body's CRC-32

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Name: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
Reason: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_REASON)]


class RankInfo(msgspec.Struct, frozen=True):
    """One rank, as it describes itself."""

    model: str
    sections: Sections
    rank: Count
    scales: list[bytes]  # for each fp8 section: little-endian float32, [part, layer, head]
    staging_bytes: Count
    checksum: bool

    def __post_init__(self) -> None:
        check_sections(self.sections)
        self.spec.check_rank(self.rank)
        if len(self.scales) != len(self.sections):
            raise AltKVError("there must be one entry of scales for each section")

    @property
    def spec(self) -> CacheSpec:
        """For what all sections have in common: the engine's ranks."""
        return self.sections[0].spec


class StagingInfo(msgspec.Struct, frozen=True):
    """How to WRITE to a receiver's staging."""

    nixl_metadata: bytes
    address: Count
    gpu: Count | None  # the device's index, or None for host memory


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


class Hello(_Message, frozen=True):
    side: RankInfo
    staging: StagingInfo


class Welcome(_Message, frozen=True):
    side: RankInfo
    lease_seconds: Annotated[float, msgspec.Meta(gt=0)]
    instance: Name = ""  # differs after a restart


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


class Open(_Message, frozen=True):
    """Ask for a ticket's tokens from `start` to `stop`. `number` then names the request."""

    number: Count
    ticket: Name
    digest: Name
    start: Count
    stop: Count


class Ready(_Message, frozen=True):
    number: Count
    num_tokens: Count  # in the whole offer


class Pull(_Message, frozen=True):
    """Grant a staging slot for one chunk. It begins `position` tokens into the pool.

    `start` and `stop` count only the tokens that its wire carries, which under DCP are not all.
    """

    number: Count
    request: Count
    position: Count
    start: Count
    stop: Count
    wire: Count = 0


class Pushed(_Message, frozen=True):
    """The WRITE to the slot has completed."""

    number: Count
    checksum: Annotated[int, msgspec.Meta(ge=0)]


class Failed(_Message, frozen=True):
    """A request has failed. In answer to a `Pull`, no write to its slot is under way or to come."""

    number: Count
    cause: Cause
    reason: Reason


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


_Admission: TypeAlias = Knock | Challenge | Answer | Hello | Welcome | Refused
Message: TypeAlias = (
    _Admission | Open | Ready | Pull | Pushed | Failed | Close | Release | Renew | Busy
)

_decode = msgspec.msgpack.Decoder(Message).decode


def frame(message: Message) -> bytes:
    return frame_body(msgspec.msgpack.encode(message))


def frame_body(body: bytes) -> bytes:
    return (
        _HEADER.pack(_MAGIC, PROTOCOL_VERSION, len(body)) + body + _TRAILER.pack(zlib.crc32(body))
    )


def take_message(buffer: bytearray, limit: int = MAX_MESSAGE_BYTES) -> Message | None:
    """Remove and return the first message in `buffer`, or None if it has not all arrived."""
    if len(buffer) < _HEADER.size:
        return None
    magic, version, size = _HEADER.unpack_from(buffer)
    if magic != _MAGIC:
        raise broken("does not speak altkv's protocol: check the address")
    if version != PROTOCOL_VERSION:
        raise broken(
            f"speaks protocol version {version} and this side {PROTOCOL_VERSION}: "
            "install the same altkv release on both"
        )
    if size > limit:
        raise AltKVError(
            f"the peer sent a message of {size} bytes; the limit is {limit}", cause="limit"
        )
    end = _HEADER.size + size
    if len(buffer) < end + _TRAILER.size:
        return None
    body, (crc,) = bytes(buffer[_HEADER.size : end]), _TRAILER.unpack_from(buffer, end)
    del buffer[: end + _TRAILER.size]
    if zlib.crc32(body) != crc:
        raise TransferError("a message was damaged on its way: check the link", cause="checksum")
    try:
        message: Message = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, AltKVError) as error:
        raise broken(f"sent a malformed message: {error!s:.500}") from None
    return message


def broken(how: str) -> AltKVError:
    return AltKVError(f"the peer {how}", cause="protocol")


def unexpected(message: Message) -> AltKVError:
    return broken(f"sent an unexpected {type(message).__name__}")


def check_name(name: str, value: str) -> str:
    """Return a ticket or digest as a message can carry it, or refuse it."""
    if not (isinstance(value, str) and len(value) <= MAX_NAME and value.isprintable()):
        raise AltKVError(
            f"{name} must be printable text of at most {MAX_NAME} characters, not {value!r:.80}"
        )
    return plain_text(name, value)
