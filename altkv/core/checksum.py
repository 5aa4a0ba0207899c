"""What both ends need to checksum a transfer. `altkv.backends.checksum` defines the sum."""

import hashlib

MODULUS = 1 << 64


def seed_of(ticket: str, chunk_format: int = 0, first_layer: int = 0) -> int:
    """Return the seed for a request's chunks, so that no other chunk can pass for one of them.

    Args:
        chunk_format: The number of their format.
        first_layer: Where they begin among that format's layers.
    """
    salt = chunk_format.to_bytes(8) + first_layer.to_bytes(8)
    digest = hashlib.blake2b(ticket.encode(), digest_size=8, salt=salt).digest()
    return int.from_bytes(digest, "little")
