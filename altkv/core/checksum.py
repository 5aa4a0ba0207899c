"""What both ends need to checksum a transfer. `altkv.backends.checksum` defines the sum."""

import hashlib

MODULUS = 1 << 64


def seed_of(ticket: str, chunk_format: int = 0) -> int:
    """The seed for a request's chunks of one format, so that no other chunk can pass for them."""
    salt = chunk_format.to_bytes(8)
    digest = hashlib.blake2b(ticket.encode(), digest_size=8, salt=salt).digest()
    return int.from_bytes(digest, "little")
