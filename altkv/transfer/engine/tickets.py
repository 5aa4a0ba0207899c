"""What passes from a prefill engine to a decode engine, through the router and perhaps a client."""

import ipaddress
from typing import Annotated, Any

import msgspec

from altkv.core.spec import MAX_RANKS
from altkv.core.validate import MAX_REQUEST_TOKENS
from altkv.errors import AltKVError
from altkv.transfer.control.addresses import split_address
from altkv.transfer.control.auth import Admission
from altkv.transfer.protocol.messages import Name, check_name

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_REQUEST_TOKENS)]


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
        signed = msgspec.convert(params.get("altkv"), SignedTicket)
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
