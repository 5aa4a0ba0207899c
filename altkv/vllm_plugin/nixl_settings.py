"""`NixlConnector`'s settings, so that an engine's config can stay as it is when it moves to altkv.

`backends`, `ucx_backend_params` and `num_threads` are settings of altkv's own, under those names.
"""

from collections.abc import Mapping
from typing import Any

from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.log import get_logger

logger = get_logger(__name__)

RENAMED = {"kv_lease_duration": "lease_seconds"}
# With the reason why each has no meaning here.
IGNORED = {
    "enforce_handshake_compat": "any layouts fit, and the models are always compared",
    "engine_ttl": "a peer is forgotten when its connection ends",
    "mamba_checkpoint_backoff": "recurrent state always moves as it is before the last token",
    "push_registration_timeout": "decode waits for as long as prefill has the request",
}


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `kv_connector_extra_config` in altkv's own names, and log what is left out.

    Raises:
        AltKVError: If a setting has two values, under its two names.
    """
    settings = dict(given)
    for name in sorted(settings.keys() & IGNORED.keys()):
        del settings[name]
        logger.info_once("altkv ignores NixlConnector's setting %s, as %s", name, IGNORED[name])
    for theirs in settings.keys() & RENAMED.keys():
        ours, value = RENAMED[theirs], settings.pop(theirs)
        if settings.setdefault(ours, value) != value:
            raise AltKVError(
                f"{theirs} is {value!r} and {ours} is {settings[ours]!r}, but they are one "
                "setting: give only one"
            )
    params = settings.get("ucx_backend_params")
    if isinstance(params, dict) and "num_threads" in params:  # which wins in `NixlConnector` too
        settings["ucx_backend_params"] = params = dict(params)
        count = params.pop("num_threads")
        settings["num_threads"] = int(count) if str(count).isdecimal() else count
    return settings
