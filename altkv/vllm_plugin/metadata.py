"""What passes between an engine's scheduler and its workers, and between engines via the router."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from altkv.errors import AltKVError


class Remote(msgspec.Struct, frozen=True):
    """The part of `kv_transfer_params` that prefill writes and decode reads."""

    ticket: str
    senders: list[str]


def read_remote(params: dict[str, Any]) -> Remote:
    """`kv_transfer_params` comes from HTTP clients, so it may hold anything."""
    try:
        return msgspec.convert(params.get("altkv"), Remote)
    except msgspec.ValidationError as error:
        raise AltKVError(
            f"kv_transfer_params has no usable 'altkv' entry ({error}): pass on, unchanged, what a "
            "prefill engine with AltKVConnector returned"
        ) from None


def prompt_digest(request: Any) -> str:
    """Identify what a prompt's cache was computed from. Decode files the bytes under its own."""
    media = [
        (f.identifier, f.mm_position.offset, f.mm_position.length) for f in request.mm_features
    ]
    adapter = request.lora_request.lora_name if request.lora_request else None
    tokens = list(request.prompt_token_ids or ())
    digest = hashlib.sha256(msgspec.msgpack.encode((tokens, adapter, media, request.cache_salt)))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.cpu().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


@dataclass
class RankAddress(KVConnectorHandshakeMetadata):
    address: str


@dataclass
class Send:
    request_id: str
    ticket: str
    digest: str
    blocks: list[int]
    num_tokens: int


@dataclass
class Receive:
    request_id: str
    params: dict[str, Any]
    digest: str
    blocks: list[int]
    tokens: range


@dataclass
class Work(KVConnectorMetadata):
    """From the scheduler to every worker, once a step."""

    sends: list[Send] = field(default_factory=list)
    receives: list[Receive] = field(default_factory=list)
    releases: list[dict[str, Any]] = field(default_factory=list)  # `kv_transfer_params` not used


@dataclass
class Received(KVConnectorWorkerMetadata):
    """From the workers to the scheduler: bytes for each request that has arrived."""

    nbytes: dict[str, int]

    def aggregate(self, other: "Received") -> "Received":
        ids = self.nbytes.keys() | other.nbytes.keys()
        return Received({id_: self.nbytes.get(id_, 0) + other.nbytes.get(id_, 0) for id_ in ids})
