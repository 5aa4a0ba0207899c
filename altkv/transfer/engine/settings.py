"""The settings that every engine's plugin takes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from altkv.core.chunks import STAGING_BYTES
from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.data.host_agents import CONNECTIONS
from altkv.transfer.data.options import MAX_HOST_THREADS, NixlOptions
from altkv.transfer.endpoint import TIMEOUT_SECONDS
from altkv.transfer.engine.listening import LAST_PORT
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
        secret_file: A file of secrets, which may change while the engine runs.
        first_port: The start of the engine's `PortRun`, or None for free ports.
        backends, ucx_backend_params, num_threads: The fields of `NixlOptions`.
        bidirectional_kv_xfer: Whether decode offers its cache to prefill for the next turn.
        kv_recompute_threshold: The fewest tokens for which prefill takes that offer.
        decoder_kv_blocks_ttl: For how many seconds an engine that only decodes keeps it.
    """

    model: str | None = None
    staging_bytes: Annotated[int, msgspec.Meta(gt=0)] | None = None
    lease_seconds: Annotated[float, msgspec.Meta(gt=0)] = LEASE_SECONDS
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0)] = TIMEOUT_SECONDS
    checksum: bool = True
    # Engines log their arguments, so the environment is the better place for this one.
    secret: str | None = msgspec.field(default_factory=lambda: os.getenv("ALTKV_SECRET") or None)
    secret_file: str | None = msgspec.field(
        default_factory=lambda: os.getenv("ALTKV_SECRET_FILE") or None
    )
    allowed_peers: list[str] | None = None
    transfer_mode: Literal["pull", "push"] = "pull"
    first_port: Annotated[int, msgspec.Meta(gt=0, le=LAST_PORT)] | None = None
    backends: tuple[str, ...] = ("UCX",)
    ucx_backend_params: dict[str, str | int | float | bool] = {}
    num_threads: Annotated[int, msgspec.Meta(ge=0, le=MAX_HOST_THREADS)] = CONNECTIONS
    bidirectional_kv_xfer: bool = False
    kv_recompute_threshold: Annotated[int, msgspec.Meta(ge=0)] = 64
    decoder_kv_blocks_ttl: Annotated[float, msgspec.Meta(gt=0)] = 480.0

    def __post_init__(self) -> None:
        if self.secret is not None and self.secret_file is not None:
            raise AltKVError(
                "give secret (ALTKV_SECRET) or secret_file (ALTKV_SECRET_FILE), but not both"
            )
        self.admission()  # refuses a short secret or a bad list
        self.nixl_options().check_checksum(self.checksum)

    @property
    def secret_source(self) -> str | Path | None:
        """The `secret` argument of an endpoint."""
        return self.secret if self.secret_file is None else Path(self.secret_file)

    def nixl_options(self) -> NixlOptions:
        """Return how NIXL is to be set up."""
        params = {name: str(value) for name, value in self.ucx_backend_params.items()}
        return NixlOptions(self.backends, params, host_threads=max(1, self.num_threads))

    def admission(self) -> Admission:
        """Return the rules for who may connect."""
        return Admission(self.secret_source, self.allowed_peers)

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
