"""What is said to a directory, and what it answers.

prefill                   directory                   decode
Announce          ->                  <-  Ask                     in either order
                              Queued  ->                          once the two are matched
Offered           ->          Found   ->                          when prefill starts on it
                                      <-  AskAgain                if prefill has preempted it
Withdraw          ->          Missing ->                          if decode still waits
                  <-  Unwanted        <-  Cancel or Decline
                              Ping    <-> Ping                    while decode waits

A `number` is chosen by the side that announces or asks. Class names are tags on the wire, and field
names are keys.
"""

import hashlib
from typing import Any, NamedTuple, TypeAlias

import msgspec

from altkv.core.identity import Identity
from altkv.transfer.protocol.messages import Count, Name, Reason

ANY_PROMPT = ""


class RequestKey(NamedTuple):
    """What both engines know of a request, as hashes."""

    request_id: Name
    prompt: Name


def request_key(request_id: str, prompt: Identity | None) -> RequestKey:
    """Return the key of a request. An id alone finds nothing, as a client may have chosen it.

    Args:
        request_id: What the router told both engines.
        prompt: From `prompt_identity`, or None for whichever prompt the request has.
    """
    if prompt is None:
        return RequestKey(_hash(request_id), ANY_PROMPT)
    # The ranks compare all of the identity later, and can then name the field that differs.
    facts = [prompt.facts[field] for field in ("tokens", "embeddings", "adapter", "cache salt")]
    if not request_id:  # nothing else tells apart the same question about two images
        facts.append(prompt.facts["media"])
    return RequestKey(_hash(request_id), _hash(*facts))


def _hash(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:32]


class _DirectoryMessage(msgspec.Struct, frozen=True, tag=True):
    pass


class Announce(_DirectoryMessage, frozen=True):
    """A request has reached prefill."""

    number: Count
    key: RequestKey


class Offered(_DirectoryMessage, frozen=True):
    """`params` hold the request's ticket. With None, it is back in prefill's queue."""

    number: Count
    params: dict[str, Any] | None


class Withdraw(_DirectoryMessage, frozen=True):
    """Prefill is done with a request. `reason` is empty if a decode engine has had it."""

    number: Count
    reason: Reason


class Unwanted(_DirectoryMessage, frozen=True):
    """No decode engine will take the request, and the directory has forgotten it."""

    number: Count


class Ask(_DirectoryMessage, frozen=True):
    number: Count
    key: RequestKey


class AskAgain(_DirectoryMessage, frozen=True):
    """The ticket that an `Ask` found has failed, and prefill is to give the request another."""

    number: Count


class Queued(_DirectoryMessage, frozen=True):
    """Prefill has the request, so `Found` or `Missing` will follow."""

    number: Count


class Found(_DirectoryMessage, frozen=True):
    number: Count
    params: dict[str, Any]


class Missing(_DirectoryMessage, frozen=True):
    number: Count
    reason: Reason


class Cancel(_DirectoryMessage, frozen=True):
    """Decode will not use the answer to an `Ask`, even if that is on its way."""

    number: Count


class Decline(_DirectoryMessage, frozen=True):
    """Decode has rejected a request, and will not ask for it."""

    key: RequestKey


class Ping(_DirectoryMessage, frozen=True):
    pass


_FromPrefill: TypeAlias = Announce | Offered | Withdraw
_FromDecode: TypeAlias = Ask | AskAgain | Cancel | Decline | Ping
_FromDirectory: TypeAlias = Unwanted | Queued | Found | Missing
DirectoryMessage: TypeAlias = _FromPrefill | _FromDecode | _FromDirectory
