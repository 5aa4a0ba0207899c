"""The settings that every engine's plugin takes."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from altkv.core.chunks import STAGING_BYTES
from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.endpoint import TIMEOUT_SECONDS
from altkv.transfer.sender import LEASE_SECONDS


class Roles(NamedTuple):
    """Whether an engine offers caches, takes them, or both."""

    sends: bool
    receives: bool


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A plugin's settings. Each means what the argument of `Sender` with its name does.

    Attributes:
        model: None leaves it to the plugin to name the model.
        staging_bytes: For each rank, over all of its roles. None takes the device's default.
        transfer_mode: With "push", prefill streams its requests and has the router ask both
            engines at once. Decode follows whichever its prefill does.
        push_port: Where prefill's directory listens in push mode, or 0 for a free port.
    """

    model: str | None = None
    staging_bytes: Annotated[int, msgspec.Meta(gt=0)] | None = None
    lease_seconds: Annotated[float, msgspec.Meta(gt=0)] = LEASE_SECONDS
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0)] = TIMEOUT_SECONDS
    checksum: bool = True
    # Engines log their arguments, so the environment is the better place for this one.
    secret: str | None = msgspec.field(default_factory=lambda: os.getenv("ALTKV_SECRET") or None)
    allowed_peers: list[str] | None = None
    transfer_mode: Literal["pull", "push"] = "pull"
    push_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0

    def __post_init__(self) -> None:
        self.admission()  # refuses a short secret or a bad list

    def admission(self) -> Admission:
        """Return the rules for who may connect."""
        return Admission(self.secret, self.allowed_peers)

    def staging_sizes(self, roles: Roles, device_type: str) -> list[int]:
        """Return the bytes of a rank's staging for each of its roles, the sender's first."""
        count = sum(roles)
        budget = self.staging_bytes or STAGING_BYTES[device_type]
        return [budget // count] * count


def parse_settings(given: Mapping[str, Any] | None, source: str) -> Settings:
    """Check what a user gave.

    Args:
        given: Values by setting, as decoded from JSON.
        source: Where the user wrote them, for the error's message.

    Raises:
        AltKVError: If a key is unknown or a value is bad.
    """
    try:
        return msgspec.convert(given or {}, Settings)
    except (msgspec.ValidationError, AltKVError) as error:
        names = ", ".join(Settings.__struct_fields__)
        raise AltKVError(f"bad {source}: {error}. Its settings are {names}") from None
