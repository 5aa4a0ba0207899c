"""What passes from a prefill engine to a decode engine, through the router and perhaps a client."""

import hashlib
import ipaddress
import re
from typing import Annotated, Any

import msgspec
import torch

from altkv.core.spec import MAX_RANKS
from altkv.core.validate import MAX_REQUEST_TOKENS
from altkv.errors import AltKVError
from altkv.transfer.control.addresses import split_address
from altkv.transfer.control.auth import Admission
from altkv.transfer.protocol.messages import Name, check_name

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_REQUEST_TOKENS)]


class SignedTicket(msgspec.Struct, frozen=True):
    """The part of `kv_transfer_params` that prefill writes and decode reads."""

    ticket: Name
    senders: Annotated[list[Name], msgspec.Meta(min_length=1, max_length=MAX_RANKS)]
    tokens: Count  # how many are on offer
    kept_from: Count = 0  # sliding-window layers may lack the tokens before this one
    signature: Name = ""  # with a secret, so that no client can make decode connect elsewhere

    def signed_facts(self) -> tuple[Any, ...]:
        return "ticket", self.ticket, self.senders, self.tokens, self.kept_from


def write_params(remote: SignedTicket, admission: Admission) -> dict[str, Any]:
    signature = admission.prove(*remote.signed_facts()).hex()
    altkv = msgspec.to_builtins(remote) | {"signature": signature}
    return {"do_remote_prefill": True, "do_remote_decode": False, "altkv": altkv}


def read_params(params: dict[str, Any], admission: Admission) -> SignedTicket:
    """`kv_transfer_params` comes from HTTP clients, so it may hold anything."""
    try:
        remote = msgspec.convert(params.get("altkv"), SignedTicket)
        check_name("ticket", remote.ticket)
        for sender in remote.senders:
            ipaddress.ip_address(split_address(sender)[0])  # looking up a name would block a step
        admission.verify("the ticket", bytes.fromhex(remote.signature), *remote.signed_facts())
    except (msgspec.ValidationError, ValueError, AltKVError) as error:
        raise AltKVError(
            f"kv_transfer_params has no usable 'altkv' entry ({error!s:.300}): pass on, unchanged, "
            "what a prefill engine with AltKVConnector returned",
            cause=getattr(error, "cause", "refused"),
        ) from None
    return remote


def first_child(request_id: str) -> str:
    """The samples of a request with `n` above 1 are named `0_ID`, `1_ID` and so on."""
    return re.sub(r"^\d+_", "0_", request_id)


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
