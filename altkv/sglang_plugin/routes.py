"""How a router has paired a request's two halves, and how that reaches SGLang's scheduler.

sglang-router gives both engines a *room* and the address of prefill's directory. vllm-router gives
them `kv_transfer_params`, which SGLang would drop, so those travel packed in `bootstrap_host`.
"""

import base64
from typing import Annotated, Any

import msgspec

from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.transfer.engine.push.messages import RequestKey, request_key
from altkv.transfer.protocol.messages import Reason

MAX_ROOM = 2**63 - 1

_PACKED = "altkv-route."


class RequestRoute(msgspec.Struct, frozen=True):
    """One client request's pairing. It comes from a client, so `params` may hold anything.

    Attributes:
        request_id: What both engines call it.
        params: Its `kv_transfer_params`, or None if it came with a room.
        directory: The host and port that came with the room.
        prompts: How many it has. Their rooms count up from `first_room`.
        rejection: Why this engine turned it away, if it did. What reaches the scheduler is then a
            stand-in, which is there to tell the other engine.
    """

    request_id: str
    params: dict[str, Any] | None = None
    directory: tuple[str, int] = ("", 0)
    prompts: Annotated[int, msgspec.Meta(ge=1)] = 1
    first_room: int = 0
    rejection: Reason = ""

    @classmethod
    def of_room(cls, host: str, port: int, room: int) -> "RequestRoute":
        """Return the route that sglang-router's fields stand for."""
        return cls(f"room {room}", directory=(host, port))

    @property
    def hands_over_token(self) -> bool:
        """Whether prefill samples the first token, as in SGLang.

        Otherwise decode runs the prompt's last token and samples from that, as in vLLM.
        """
        return self.params is None

    def key(self, prompt: Identity) -> RequestKey:
        """Return the request's key in the directory.

        A lone prompt is matched by its id, so that the ranks get to say how two prompts differ.
        """
        alone = self.prompts == 1 and self.request_id
        return request_key(self.request_id, None if alone else prompt)

    def token_key(self, prompt: Identity) -> RequestKey:
        """Return the key under which prefill lists the first token."""
        return request_key(f"first token of {self.request_id}", prompt)

    def pack(self) -> str:
        """Return the route as a `bootstrap_host`."""
        return _PACKED + base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()


def is_packed(host: object) -> bool:
    """Return whether a `bootstrap_host` holds a route, and not a host."""
    return isinstance(host, str) and host.startswith(_PACKED)


def read_route(host: str, port: int, room: int) -> RequestRoute:
    """Return a request's route, given its `bootstrap_` fields.

    Raises:
        AltKVError: If they are malformed.
    """
    if not 0 < room <= MAX_ROOM:  # SGLang takes 0 for "nothing has arrived", and would wait on
        raise AltKVError(f"bootstrap_room must be from 1 to {MAX_ROOM}, not {room}")
    if not is_packed(host):
        return RequestRoute.of_room(host, port, room)
    try:
        packed = base64.urlsafe_b64decode(host.removeprefix(_PACKED))
        return msgspec.json.decode(packed, type=RequestRoute)
    except (ValueError, RecursionError) as error:
        raise AltKVError(f"bootstrap_host is malformed ({error!s:.200})") from None
