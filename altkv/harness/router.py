"""One request through a prefill engine and a decode engine."""

from typing import Any

from altkv.errors import AltKVError, TransferError
from altkv.harness.engine import Server
from altkv.harness.sglang_engine import SglangEngine


def hand_over(prefill: Server, decode: Server, **request: Any) -> Any:
    """Do what a router does for one greedy request, and return decode's response.

    Its `kv_transfer_params` has `bytes_transferred`. SGLang's responses lack that, so it is then
    the rise of a metric, which counts other requests too.

    Args:
        prefill: Computes the prompt's cache.
        decode: Receives it, and generates.
        **request: The body of a `/v1/completions` request.

    Raises:
        AltKVError: An engine refused the request, or the prompt leaves nothing to move.
        TransferError: An engine failed, or decode answered without receiving the cache.
    """
    request = {"temperature": 0, "repetition_penalty": 1, "return_token_ids": True} | request
    first = prefill.complete(
        **request | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    )
    request["kv_transfer_params"] = first["kv_transfer_params"]
    if isinstance(decode, SglangEngine):
        before = decode.received_bytes()
        response = decode.complete(**request)
        response["kv_transfer_params"] = {"bytes_transferred": decode.received_bytes() - before}
    else:
        response = decode.complete(**request)
    if not (response.get("kv_transfer_params") or {}).get("bytes_transferred"):
        if response["usage"]["prompt_tokens"] == 1:
            raise AltKVError("decode runs this model's last token itself: give a longer prompt")
        raise TransferError(f"decode answered without receiving the cache: see {decode.log}")
    return response
