"""What passes from a prefill engine to a decode engine, through the router and perhaps a client."""

import ipaddress
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from altkv.core.spec import MAX_RANKS
from altkv.core.validate import MAX_REQUEST_TOKENS
from altkv.errors import AltKVError
from altkv.transfer.control.addresses import split_address
from altkv.transfer.control.auth import Admission
from altkv.transfer.protocol.messages import Name, check_name

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_REQUEST_TOKENS)]
Fields = TypeVar("Fields", bound=msgspec.Struct)

# The key for a request with several prompts: the `altkv` entry of each but the first.
LATER_PROMPTS = "altkv_later_prompts"


class SignedTicket(msgspec.Struct, frozen=True):
    """The part of `kv_transfer_params` that prefill writes and decode reads.

    Its fields are the keys of released JSON, and their order is signed, so neither may change.

    Attributes:
        senders: The address of each of prefill's ranks.
        tokens: How many are on offer.
        kept_from: Sliding-window layers may lack the tokens before this one.
        signature: With a secret, it keeps a client from making decode connect elsewhere.
    """

    ticket: Name
    senders: Annotated[list[Name], msgspec.Meta(min_length=1, max_length=MAX_RANKS)]
    tokens: Count
    kept_from: Count = 0
    signature: Name = ""

    def signed_facts(self) -> tuple[Any, ...]:
        """Return what the signature covers."""
        return "ticket", self.ticket, self.senders, self.tokens, self.kept_from


def write_params(signed: SignedTicket, admission: Admission) -> dict[str, Any]:
    """Return the `kv_transfer_params` of prefill's response, signed if there is a secret."""
    signature = admission.prove(*signed.signed_facts()).hex()
    altkv = msgspec.to_builtins(signed) | {"signature": signature}
    return {"do_remote_prefill": True, "do_remote_decode": False, "altkv": altkv}


def read_params(params: dict[str, Any], admission: Admission) -> SignedTicket:
    """Return the ticket in `kv_transfer_params`, which comes from a client and may hold anything.

    Raises:
        AltKVError: If it is malformed, or with cause `denied` if its signature is wrong.
    """
    try:
        signed = convert_fields(params.get("altkv"), SignedTicket)
        check_name("ticket", signed.ticket)
        for sender in signed.senders:
            ipaddress.ip_address(split_address(sender)[0])  # looking up a name would block a step
        admission.verify("the ticket", bytes.fromhex(signed.signature), *signed.signed_facts())
    except (msgspec.ValidationError, ValueError, AltKVError) as error:
        raise AltKVError(
            f"kv_transfer_params has no usable 'altkv' entry ({error!s:.300}): pass on, unchanged, "
            "what a prefill engine with AltKVConnector returned",
            cause=getattr(error, "cause", "refused"),
        ) from None
    return signed


def convert_fields(given: object, kind: type[Fields]) -> Fields:
    """Do as `msgspec.convert`, but take 5.0 for 5: a protobuf `Struct` has only floats."""
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError:
        if not isinstance(given, dict):
            raise
        whole = {k: int(v) for k, v in given.items() if isinstance(v, float) and v.is_integer()}
        return msgspec.convert(given | whole, kind)


def join_params(each: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """Return a response's `kv_transfer_params`, given those of each of its prompts.

    They are the first prompt's, with the others' tickets and everyone's bytes.
    """
    first, *later = (params or {} for params in each)
    joined = dict(first)
    if with_ticket := [params for params in later if "altkv" in params]:
        roles = {key: with_ticket[0][key] for key in ("do_remote_prefill", "do_remote_decode")}
        joined |= roles | {LATER_PROMPTS: [params.get("altkv") for params in later]}
    moved = [one["bytes_transferred"] for one in (first, *later) if "bytes_transferred" in one]
    if moved:
        joined["bytes_transferred"] = sum(moved)
    return joined or each[0]


def prompt_count(params: dict[str, Any]) -> int:
    """Return how many prompts a client's `kv_transfer_params` are for."""
    later = params.get(LATER_PROMPTS)
    return 1 + len(later) if isinstance(later, list) else 1


def params_of_prompt(params: dict[str, Any], index: int) -> dict[str, Any]:
    """Undo `join_params` for one prompt. What it has not joined is the same for every prompt."""
    count = prompt_count(params)
    if index == 0 or count == 1:
        return params
    shared = {key: value for key, value in params.items() if key != "altkv"}
    entry = params[LATER_PROMPTS][index - 1] if index < count else None
    return shared if entry is None else shared | {"altkv": entry}
