"""vLLM's requests, as the connector's scheduler reads and shortens them."""

import re
from typing import Any

from vllm.v1.request import Request, RequestStatus

from altkv.core.identity import Identity
from altkv.transfer.engine.adapters import Adapter
from altkv.transfer.engine.identity import Media, hash_tensors, prompt_identity, unknown
from altkv.transfer.engine.push.params import transfer_id

# vLLM runs a request with `n` above 1 as samples named `0_ID`, `1_ID` and so on.
_SAMPLE_NUMBER = re.compile(r"^\d+_")
_RANDOM_SUFFIX = re.compile(r"(-[0-9a-f]{8})?")  # which vLLM adds to a client's id
# How vLLM's API server names a request, given its `X-Request-Id`, and a prompt of a completion.
_NAMED_BY_HEADER = re.compile(r"cmpl-(.*)-\d+|(?:chatcmpl|generate-tokens)-(.*)", re.DOTALL)
_PROMPT_OF_COMPLETION = re.compile(r"cmpl-.*-(\d{1,9})", re.DOTALL)
_COUNTED_MEDIA = re.compile(r"uuid:renderer\d+-mm-\d+-")


class EngineRequest:
    """A live view of one of vLLM's requests, for the scheduler's thread.

    Attributes:
        id: vLLM's name for it.
    """

    def __init__(self, request: Any, vllm_config: Any, kv_cache_config: Any) -> None:
        self.id: str = request.request_id
        self._request = request
        self._config = vllm_config
        self._cache_config = kv_cache_config

    @property
    def first_sample_id(self) -> str:
        """The id of sample 0, if this is one of a request's samples, or else its own."""
        return self.id if self._is_whole else _SAMPLE_NUMBER.sub("0_", self.id)

    @property
    def _is_whole(self) -> bool:
        client_id = getattr(self._request, "_altkv_client_id", None)
        return bool(
            client_id is not None
            and self.id.startswith(client_id)
            and _RANDOM_SUFFIX.fullmatch(self.id, len(client_id))
        )

    @property
    def prompt_index(self) -> int:
        """Which of a completion's prompts it is, or else 0."""
        client_id = getattr(self._request, "_altkv_client_id", None) or ""
        match = _PROMPT_OF_COMPLETION.fullmatch(client_id)
        return int(match[1]) if match else 0

    @property
    def shared_id(self) -> str:
        """The `transfer_id` or `X-Request-Id` that a router gives both engines, or nothing.

        vLLM drops that header from some kinds of request.
        """
        if name := transfer_id(self.params):
            return name
        match = _NAMED_BY_HEADER.fullmatch(getattr(self._request, "_altkv_client_id", None) or "")
        return (match[1] or match[2] or "") if match else ""

    @property
    def rejected(self) -> bool:
        """Whether it only stands for a request that was turned away. Its prompt may be made up."""
        return bool(self._request.abort_immediately)

    @property
    def preemptions(self) -> int:
        """How often vLLM has taken its blocks away."""
        return int(self._request.num_preemptions)

    @property
    def params(self) -> dict[str, Any]:
        """Its `kv_transfer_params`. They come from a client, so they may hold anything."""
        params = getattr(self._request, "_altkv_params", self._request.kv_transfer_params)
        return params if isinstance(params, dict) else {}

    @property
    def prompt_tokens(self) -> int:
        """The length of its prompt."""
        return int(self._request.num_prompt_tokens)

    @property
    def computed_tokens(self) -> int:
        """The tokens that earlier steps were given, or that came from a cache."""
        return int(self._request.num_computed_tokens)

    @property
    def settled_tokens(self) -> int:
        """Those of its prompt and output that are in its cache. A step may yet write the last."""
        return min(self.computed_tokens, int(self._request.num_tokens) - 1)

    @property
    def may_be_continued(self) -> bool:
        """Whether it has one sample, and its tokens and media alone decide that one's cache."""
        request = self._request
        return self._is_whole and request.lora_request is None and request.prompt_embeds is None

    @property
    def ends_with_prompt(self) -> bool:
        """Whether it asks for just the one token that its prompt's last step samples."""
        return bool(self._request.max_tokens == 1)

    @property
    def completed(self) -> bool:
        """Whether it has ended by itself, and not by an abort or an error."""
        ends = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED
        return self._request.status in ends

    @property
    def awaits_load(self) -> bool:
        """Whether vLLM has given it blocks, and will not run it until a load has ended."""
        return bool(self._request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)

    @property
    def adapter(self) -> Adapter | None:
        """Its LoRA adapter."""
        lora = self._request.lora_request
        return Adapter(lora.lora_int_id, lora.lora_path) if lora else None

    def hide_params(self) -> None:
        """Keep its `kv_transfer_params` from the engine's other connectors.

        `NixlConnector` acts on any `do_remote_prefill` or `do_remote_decode`, whatever its role.
        """
        self._request._altkv_params = self.params
        self._request.kv_transfer_params = None

    def can_end_at(self, stop: int) -> bool:
        """Return whether a decode engine could take over after the prompt's first `stop` tokens."""
        positions = [feature.mm_position for feature in self._request.mm_features]
        cuts_media = any(position.offset + position.length > stop for position in positions)
        return stop >= 1 and not cuts_media and not self._request.skip_reading_external_kv

    def end_at(self, stop: int) -> None:
        """Cut a new request's prompt to `stop` tokens, and have it generate one."""
        request = self._request
        for field in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
            whole = getattr(request, field)
            if whole is not None:
                setattr(request, field, whole[:stop])
        del request._all_token_ids[stop:]
        request.num_prompt_tokens = stop
        request.max_tokens = 1
        request.truncate_block_hashes(
            self._cache_config.hash_block_size, self._config.num_hash_lookahead_tokens
        )

    def identify(self, stop: int | None = None) -> Identity:
        """Return what its prompt's cache is computed from, but for its adapter's contents.

        Args:
            stop: Identify this many of its first tokens instead, which may include its output.
        """
        request = self._request
        tokens, features = request.prompt_token_ids or (), request.mm_features
        if stop is not None:
            tokens = request.all_token_ids[:stop]
            features = [feature for feature in features if feature.mm_position.offset < stop]
        lora = request.lora_request
        # An engine's settings for media and for adapters matter only to prompts that have them.
        settings = {"positions given as tokens": request.prompt_is_token_ids}
        if features:
            settings |= self._media_settings()
        if lora:
            settings |= self._adapter_settings()
        return prompt_identity(
            tokens,
            adapter=lora.lora_name if lora else None,
            media=[self._media(feature) for feature in features],
            salt=request.cache_salt,
            embeddings=request.prompt_embeds,
            settings=settings,
        )

    def _media(self, feature: Any) -> Media:
        name = feature.mm_hash or feature.identifier  # the latter may include an adapter's path
        multimodal = self._config.model_config.multimodal_config
        # With no cache to look media up in, vLLM does not hash them. Each process counts them.
        counts = (
            multimodal.mm_processor_cache_gb == 0
            and not self._config.cache_config.enable_prefix_caching
        )
        named_by_client = name.startswith("uuid:") and not _COUNTED_MEDIA.match(name)
        if not counts or named_by_client:
            contents = name
        elif feature.data is None or getattr(feature, "is_metadata_only", False):
            contents = unknown("vLLM has neither its hash nor its data")
        else:
            contents = f"processed:{hash_tensors(feature.data.get_data())}"
        position = feature.mm_position
        return Media(feature.identifier, contents, position.offset, position.length)

    def _media_settings(self) -> dict[str, object]:
        model = self._config.model_config
        multimodal = model.multimodal_config
        options = dict(multimodal.mm_processor_kwargs or {})
        options.pop("device", None)
        return {
            "mm_processor_kwargs": options,
            "media_io_kwargs": multimodal.media_io_kwargs,
            "video pruning": multimodal.get_video_pruning_spec(),
            "image processor config": model.hf_image_processor_config,
        }

    def _adapter_settings(self) -> dict[str, object]:
        """These choose which of an adapter's weights the engine applies, and how."""
        config = self._config.lora_config
        return {
            "lora_target_modules": set(config.target_modules or ()),
            # vLLM 0.34 has no such setting, and always applies them.
            "enable_lora_embedding_modules": getattr(config, "enable_embedding_modules", True),
            "enable_tower_connector_lora": (
                config.enable_tower_connector_lora and bool(self._request.mm_features)
            ),
            "is_3d_lora_weight": (
                config.enable_mixed_moe_lora_format and self._request.lora_request.is_3d_lora_weight
            ),
        }


_make_request = Request.from_engine_core_request.__func__


def keep_client_ids() -> None:
    """Have vLLM's requests keep their clients' ids, which tell a client's `7_abc` from a sample."""

    def make_request(cls: type, message: Any, *args: Any, **kwargs: Any) -> Any:
        request = _make_request(cls, message, *args, **kwargs)
        request._altkv_client_id = message.external_req_id
        return request

    Request.from_engine_core_request = classmethod(make_request)
