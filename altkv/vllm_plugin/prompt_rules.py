"""Which of a prompt's tokens move, and in which blocks, for each kind of cache group.

Decode always runs the prompt's last token, to sample from it. With full attention that only
rewrites a row. But a recurrent state would take the token in twice, and a sliding window would
reach one token further back than vLLM has kept. For such models prefill stops a token short.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager

from altkv.core.retention import window_start


def window_of(group: Any) -> int | None:
    return group.sliding_window_reach + 1 if group.manager_cls is SlidingWindowManager else None


class PromptRules:
    """
    Attributes:
        held_back: The tokens at the end of a prompt that are left to decode.
        written_late: Whether a step may still write its blocks after vLLM has its output and has
            freed them. A drafter runs after sampling, and so does the upkeep of recurrent state.
    """

    def __init__(self, vllm_config: Any, kv_cache_config: Any) -> None:
        self._config, self._cache_config = vllm_config, kv_cache_config
        self._groups = kv_cache_config.kv_cache_groups
        self._windows = {  # and their block sizes
            index: (window, group.block_size)
            for index, group in enumerate(self._groups)
            if (window := window_of(group))
        }
        # This engine may keep every token of a model for which the other keeps only windows.
        windowed = vllm_config.model_config.get_sliding_window() or self._windows
        recurrent = any(group.manager_cls is MambaManager for group in self._groups)
        self.held_back: int = max(
            1 if windowed or recurrent else 0, vllm_config.num_reprefillable_tokens
        )
        self.written_late = recurrent or vllm_config.speculative_config is not None

    def shorten(self, request: Any) -> bool:
        """Make a new request end where decode is to take over, unless decode could not."""
        stop = request.num_prompt_tokens - self.held_back
        media = [feature.mm_position for feature in request.mm_features]
        cuts_media = any(place.offset + place.length > stop for place in media)
        if stop < 1 or cuts_media or request.skip_reading_external_kv:
            return False
        for field in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
            if (whole := getattr(request, field)) is not None:
                setattr(request, field, whole[:stop])
        del request._all_token_ids[stop:]
        request.num_prompt_tokens, request.max_tokens = stop, 1
        request.truncate_block_hashes(
            self._cache_config.hash_block_size, self._config.num_hash_lookahead_tokens
        )
        return True

    def tables(self, blocks: Sequence[list[int]], stop: int) -> list[list[int]]:
        """Each group's table. Of a recurrent one, only the block with the state at `stop`."""
        return [
            [table[max(0, stop - 1) // group.block_size]]
            if group.manager_cls is MambaManager
            else table
            for group, table in zip(self._groups, blocks, strict=True)
        ]

    def kept_from(self, stop: int) -> int:
        """The token from which every layer still has all of a request of `stop` tokens."""
        return max((window_start(stop, *sizes) for sizes in self._windows.values()), default=0)

    def unfilled_blocks(self, stop: int, kept_from: int) -> dict[int, int]:
        """By group, the place in its table of a first block whose head the sender may have freed.

        This request never attends to that head, but one that shares its prefix could.
        """
        return {
            index: window_start(stop, window) // block
            for index, (window, block) in self._windows.items()
            if window_start(stop, window, block) < min(window_start(stop, window), kept_from)
        }
