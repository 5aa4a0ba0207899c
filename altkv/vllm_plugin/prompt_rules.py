"""Which of a prompt's tokens move, and in which blocks, for each kind of cache group.

Decode always runs the prompt's last token, to sample from it. With full attention that only
rewrites a row. But a recurrent state would take the token in twice, and a sliding window would
reach one token further back than vLLM has kept. For such models prefill stops a token short.
"""

from altkv.core.retention import LocalAttention
from altkv.core.validate import cdiv
from altkv.vllm_plugin.compat.scheduling import BlockTables, SchedulingConfig


class PromptRules:
    """Answers those questions for one engine. It keeps no state.

    Attributes:
        held_back: How many tokens at the end of a prompt are left to decode.
        written_late: Whether a step may still write its blocks after vLLM has its output and has
            freed them. A drafter runs after sampling, and so does the upkeep of recurrent state.
        may_stream: Whether what a step computes may leave before vLLM has accepted its output.
        may_preview: Whether a step's own work on the GPU completes its blocks. Streams need it too.
    """

    def __init__(self, config: SchedulingConfig) -> None:
        self._groups = config.groups
        retentions = [group.retention for group in config.groups]
        self._windows = {
            index: retention
            for index, retention in enumerate(retentions)
            if isinstance(retention, LocalAttention)
        }
        # This engine may keep every token of a model for which the other keeps only windows.
        stops_short = config.model_has_window or any(one.must_end_at_offer for one in retentions)
        self.held_back = max(1 if stops_short else 0, config.recomputed_tokens)
        self.written_late = config.speculates or not all(one.counts_tokens for one in retentions)
        self.may_stream = not config.masks_faults
        self.may_preview = not config.has_host_pages

    def tables(self, blocks: BlockTables, stop: int) -> list[list[int]]:
        """Return each group's table. A recurrent group's is the block with the state at `stop`."""
        last_token = max(0, stop - 1)
        return [
            table if group.retention.counts_tokens else [table[last_token // group.block_size]]
            for group, table in zip(self._groups, blocks, strict=True)
        ]

    def readable_blocks(self, stop: int, num_tokens: int) -> list[range]:
        """Return the entries of each group's table that decode may read, of a stream.

        Args:
            stop: How many of the stream's `num_tokens` are published.
        """
        entries = []
        for retention, block_size in self._groups:
            end = cdiv(stop, block_size)
            if retention.counts_tokens:
                start = retention.live(range(num_tokens)).start // block_size
            else:
                start = end - 1 if stop == num_tokens else end
            entries.append(range(start, end))
        return entries

    def kept_from(self, stop: int) -> int:
        """Return the token from which every layer still has all of a request of `stop` tokens."""
        starts = [window.live(range(stop)).start for window in self._windows.values()]
        return max(starts, default=0)

    def incomplete_blocks(self, stop: int, kept_from: int) -> dict[int, int]:
        """Return `{group: index in its table}` for each window's first block, if it may have a gap.

        Prefill may have freed that block's earliest tokens. This request never attends to them, but
        one that shares its prefix could, so the block must stay out of the prefix cache.

        Args:
            stop: Where the received tokens end.
            kept_from: What `kept_from` gave on prefill.
        """
        blocks = {}
        for index, window in self._windows.items():
            first_needed = window.first_needed(stop)
            block_start = window.live(range(stop)).start
            if block_start < min(first_needed, kept_from):
                blocks[index] = block_start // window.step
        return blocks
