"""What a receiver rank and a sender rank say to each other, and how it is framed.

receiver                      sender
Hello                  ->
                       <-     Welcome or Refused          once for each connection
Open                   ->
                       <-     Ready or Failed             once for each request
Pull                   ->
                       <-     Pushed or Failed            once for each chunk
Release                ->
"""

import struct
from typing import Annotated, TypeAlias

import msgspec

from altkv.errors import AltKVError
from altkv.spec import CacheSpec

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 1 << 22
MAX_NAME = 256

_MAGIC = b"AKV"
_HEADER = struct.Struct("!3sBI")  # magic, protocol version, length of the msgpack body

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Name: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]


class Side(msgspec.Struct, frozen=True):
    """One rank, as it describes itself."""

    model: str
    spec: CacheSpec
    rank: Count
    scales: bytes  # little-endian float32, [K/V, layer, this rank's head]
    slot_bytes: Count


class StagingInfo(msgspec.Struct, frozen=True):
    """How to WRITE to a receiver's staging slots."""

    nixl_metadata: bytes
    addresses: list[Count]
    gpu: Count | None  # the device's index, or None for host memory


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Hello(_Message, frozen=True):
    side: Side
    staging: StagingInfo


class Welcome(_Message, frozen=True):
    side: Side


class Refused(_Message, frozen=True):
    reason: str


class Open(_Message, frozen=True):
    """Ask for a ticket's tokens from `start` to `stop`. The receiver numbers its requests."""

    request: Count
    ticket: Name
    digest: Name
    start: Count
    stop: Count


class Ready(_Message, frozen=True):
    request: Count
    num_tokens: Count  # in the whole offer


class Pull(_Message, frozen=True):
    """Grant a staging slot for one chunk."""

    request: Count
    slot: Count
    start: Count
    stop: Count


class Pushed(_Message, frozen=True):
    """The WRITE to the slot has completed."""

    slot: Count


class Failed(_Message, frozen=True):
    """In answer to a `Pull`, this also promises that its slot will not be written."""

    request: Count
    reason: str
    slot: Count | None = None


class Release(_Message, frozen=True):
    """This rank is done with the ticket, whether it succeeded, failed or never opened it."""

    request: Count
    ticket: Name


Message: TypeAlias = Hello | Welcome | Refused | Open | Ready | Pull | Pushed | Failed | Release

_decode = msgspec.msgpack.Decoder(Message).decode


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _HEADER.pack(_MAGIC, PROTOCOL_VERSION, len(body)) + body


def take_message(buffer: bytearray) -> Message | None:
    """Remove and return the first message in `buffer`, or None if it has not all arrived."""
    if len(buffer) < _HEADER.size:
        return None
    magic, version, size = _HEADER.unpack_from(buffer)
    if magic != _MAGIC:
        raise AltKVError("the peer does not speak altkv's protocol: check the address")
    if version != PROTOCOL_VERSION:
        raise AltKVError(
            f"the peer speaks protocol version {version} and this side {PROTOCOL_VERSION}: "
            "install the same altkv release on both"
        )
    if size > MAX_MESSAGE_BYTES:
        raise AltKVError(
            f"the peer sent a message of {size} bytes; the limit is {MAX_MESSAGE_BYTES}"
        )
    end = _HEADER.size + size
    if len(buffer) < end:
        return None
    body = bytes(buffer[_HEADER.size : end])
    del buffer[:end]
    try:
        message: Message = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise AltKVError(f"the peer sent a malformed message: {error}") from None
    return message


def check_name(name: str, value: str) -> None:
    """Refuse a ticket or digest that a message could not carry."""
    if not (isinstance(value, str) and len(value) <= MAX_NAME and value.isprintable()):
        raise AltKVError(
            f"{name} must be printable text of at most {MAX_NAME} characters, not {value!r:.80}"
        )
