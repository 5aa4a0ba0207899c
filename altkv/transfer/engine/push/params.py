"""What a router keeps of a prefill engine in push mode, and passes to decode with each request.

The keys are those that vllm-router keeps. It drops all others.
"""

import ipaddress
from typing import Annotated, Any

import msgspec

from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.engine.tickets import convert_fields
from altkv.transfer.protocol.links import Address
from altkv.transfer.protocol.messages import Name

_PREFIX = "altkv:"  # of `remote_engine_id`. The address's signature follows it


class _PushParams(msgspec.Struct, frozen=True):
    remote_engine_id: Name
    remote_host: Name
    remote_port: Annotated[int, msgspec.Meta(gt=0, le=65535)]
    remote_request_id: str


def write_push_params(directory: Address, request_id: str, admission: Admission) -> dict[str, Any]:
    """Return what prefill adds to its response's `kv_transfer_params`."""
    signature = admission.prove("directory", *directory).hex()
    params = _PushParams(_PREFIX + signature, directory.ip, directory.port, request_id)
    roles = {"do_remote_prefill": True, "do_remote_decode": False}
    return {**roles, "transfer_mode": "push", **msgspec.to_builtins(params)}


def names_a_directory(params: dict[str, Any]) -> bool:
    """Return whether decode's `kv_transfer_params` have a directory in the place of a ticket."""
    engine = params.get("remote_engine_id")
    return "altkv" not in params and isinstance(engine, str) and engine.startswith(_PREFIX)


def transfer_id(params: dict[str, Any]) -> str:
    """Return the name that some routers give a request for both engines, or nothing."""
    name = params.get("transfer_id")
    return name if isinstance(name, str) else ""


def read_push_params(params: dict[str, Any], admission: Admission) -> tuple[Address, str]:
    """Return the directory and the request's id. `params` come from a client.

    Raises:
        AltKVError: If they are malformed, or with cause `denied` if their signature is wrong.
    """
    try:
        if name := transfer_id(params):
            params = params | {"remote_request_id": name}
        push = convert_fields(params, _PushParams)
        ipaddress.ip_address(push.remote_host)  # looking up a name would block a step
        directory = Address(push.remote_host, push.remote_port)
        signature = bytes.fromhex(push.remote_engine_id.removeprefix(_PREFIX))
        admission.verify("the address", signature, "directory", *directory)
    except (msgspec.ValidationError, ValueError, AltKVError) as error:
        raise AltKVError(
            f"kv_transfer_params do not name a prefill engine in push mode ({error!s:.300}): pass "
            "on its remote_engine_id, remote_host and remote_port, and give remote_request_id or "
            "transfer_id",
            cause=getattr(error, "cause", "refused"),
        ) from None
    return directory, push.remote_request_id
