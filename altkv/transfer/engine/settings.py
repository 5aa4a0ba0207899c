"""The connector's settings, from `kv_connector_extra_config`."""

import os
from typing import Annotated, Any

import msgspec

from altkv.core.chunks import STAGING_BYTES
from altkv.errors import AltKVError
from altkv.transfer.control.auth import Admission
from altkv.transfer.loop import TIMEOUT_SECONDS
from altkv.transfer.sender import LEASE_SECONDS


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str | None = None
    staging_bytes: Annotated[int, msgspec.Meta(gt=0)] | None = None
    lease_seconds: Annotated[float, msgspec.Meta(gt=0)] = LEASE_SECONDS
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0)] = TIMEOUT_SECONDS
    checksum: bool = True
    # vLLM logs its arguments, so the environment is the better place for this one.
    secret: str | None = msgspec.field(default_factory=lambda: os.getenv("ALTKV_SECRET") or None)
    allowed_peers: list[str] | None = None

    def __post_init__(self) -> None:
        self.admission()  # refuses a short secret or a bad list

    def admission(self) -> Admission:
        return Admission(self.secret, self.allowed_peers)


def read_settings(transfer_config: Any) -> Settings:
    try:
        return msgspec.convert(transfer_config.kv_connector_extra_config or {}, Settings)
    except (msgspec.ValidationError, AltKVError) as error:
        raise AltKVError(
            f"bad kv_connector_extra_config for AltKVConnector: {error}. "
            f"Its settings are {', '.join(Settings.__struct_fields__)}"
        ) from None


def staging_pools(transfer_config: Any, device_type: str) -> list[int]:
    """The size of a rank's pool for each of its roles. With `kv_both` they share the budget."""
    roles = transfer_config.is_kv_producer + transfer_config.is_kv_consumer
    budget = read_settings(transfer_config).staging_bytes or STAGING_BYTES[device_type]
    return [budget // roles] * roles
