"""Messages as bytes: a header, a msgpack body and its CRC-32."""

import struct
import zlib

import msgspec

from altkv.errors import AltKVError, TransferError
from altkv.transfer.protocol.limits import MAX_MESSAGE_BYTES
from altkv.transfer.protocol.messages import Message, broken

PROTOCOL_VERSION = 1

_MAGIC = b"AKV"
_HEADER = struct.Struct("!3sBI")  # magic, protocol version, length of the body
_TRAILER = struct.Struct("!I")  # the body's CRC-32

_decode = msgspec.msgpack.Decoder(Message).decode


def frame(message: Message) -> bytes:
    """Return a message as it is sent."""
    return frame_body(msgspec.msgpack.encode(message))


def frame_body(body: bytes) -> bytes:
    """Return msgpack bytes between a header and a trailer."""
    header = _HEADER.pack(_MAGIC, PROTOCOL_VERSION, len(body))
    return header + body + _TRAILER.pack(zlib.crc32(body))


def take_message(buffer: bytearray, limit: int = MAX_MESSAGE_BYTES) -> Message | None:
    """Remove and return the first message in `buffer`, or None if it has not all arrived.

    Raises:
        AltKVError: The bytes are not a message, or its body is longer than `limit`.
    """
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
    body = bytes(buffer[_HEADER.size : end])
    (crc,) = _TRAILER.unpack_from(buffer, end)
    del buffer[: end + _TRAILER.size]
    if zlib.crc32(body) != crc:
        raise TransferError("a message was damaged on its way: check the link", cause="checksum")
    try:
        message: Message = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise malformed(error) from None
    return message


def malformed(error: Exception) -> AltKVError:
    """Return the error for a message that could not be read because of `error`."""
    return broken(f"sent a malformed message: {error!s:.500}")
