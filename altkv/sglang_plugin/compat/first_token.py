"""What SGLang's prefill tells its decode besides the cache: a row of its `MetadataBuffers`."""

from typing import Any

from altkv.errors import AltKVError

FIELDS = (
    "output_ids",
    "cached_tokens",
    "output_token_logprobs_val",
    "output_token_logprobs_idx",
    "output_top_logprobs_val",
    "output_top_logprobs_idx",
    # A server has these only if it is told to.
    "output_customized_info",
    "output_customized_info_len",
    "output_token_sampling_mask_len",
    "output_token_sampling_mask_idx",
    "output_token_sampling_logprobs",
)


class FirstTokens:
    """A rank's rows: for each request the first token, its log-probabilities and some counts."""

    def __init__(self, buffers: Any) -> None:
        tensors = {name: getattr(buffers, name) for name in FIELDS}
        self._rows = {
            name: tensor.numpy().view("uint8")
            for name, tensor in tensors.items()
            if tensor is not None
        }
        self._rooms = buffers.bootstrap_room.numpy()

    def read(self, index: int) -> dict[str, Any]:
        """Return a row that prefill has filled."""
        return {name: rows[index].tobytes() for name, rows in self._rows.items()}

    def write(self, index: int, room: int, token: dict[str, Any] | None) -> None:
        """Fill a row on decode, with zeros if no token is handed over, and mark it as arrived.

        Raises:
            AltKVError: If prefill's rows are not like this engine's.
        """
        for name in (self._rows.keys() | token.keys()) if token is not None else ():
            sent = token.get(name, b"") if token else b""
            size = self._rows[name].shape[1] if name in self._rows else 0
            if not isinstance(sent, bytes) or len(sent) != size:
                raise AltKVError(
                    f"prefill's {name!s:.80} does not have decode's {size} bytes: give both the "
                    "same --disaggregation-max-top-logprobs-num and SGLANG_*DISAGG* variables"
                )
        for name, rows in self._rows.items():
            rows[index] = memoryview(token[name]) if token else 0
        self._rooms[index, 0] = room
