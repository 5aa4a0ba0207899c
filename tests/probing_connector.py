"""The real connector, with ways to see what a received cache does in an engine.

Each engine has files whose names begin with `$PROBE`:

- `.erase`, while it exists, has a regular expression. Once a request has been received, its blocks
  are zeroed in each tensor whose name has a match. A layer's states are `NAME:0` and `NAME:1`.
- `.blocks` has the tables of the last request to be received. So send one at a time.
- `.drafts` gets a line for each token that a drafter proposes, with its log-probabilities.

With `$SHUFFLED_PAGES`, attention keeps its pages in a format that altkv does not know.
"""

import json
import os
import re
from pathlib import Path

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from altkv.vllm_cpu.attention import TorchAttention, TorchBackend
from altkv.vllm_cpu.platform import AltKVCpuPlatform
from altkv.vllm_plugin import connector


def probe(suffix):
    return Path(os.environ["PROBE"]).with_suffix(suffix)


class AltKVConnector(connector.AltKVConnector):
    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            probe(".blocks").write_text(json.dumps(blocks.get_block_ids()))
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        if results.finished_recving and probe(".erase").exists():
            self._erase(probe(".erase").read_text(), json.loads(probe(".blocks").read_text()))
        return results

    def _erase(self, pattern, tables):
        """Only the request's own blocks, as layers of different groups share their memory."""
        config = self._kv_cache_config
        layers = self._vllm_config.compilation_config.static_forward_context
        for group, table in zip(config.kv_cache_groups, tables, strict=True):
            for name in group.kv_cache_specs:
                cache = layers[name].kv_cache
                for part, tensor in enumerate(cache if isinstance(cache, tuple) else [cache]):
                    if re.search(pattern, f"{name}:{part}"):
                        tensor.unflatten(0, (config.num_blocks, -1))[table] = 0


def recording(sample_draft):
    def record(speculator, hidden_states, positions, requests, heat, seeds, step, *args, **kwargs):
        logits = speculator.compute_draft_logits(hidden_states, 0)
        if get_tensor_model_parallel_rank() == 0:
            line = [int(positions[0]), int(step), logits[0].log_softmax(-1).tolist()]
            with probe(".drafts").open("a") as file:
                file.write(json.dumps(line) + "\n")
        inputs = hidden_states, positions, requests, heat, seeds, step
        return sample_draft(speculator, *inputs, *args, **kwargs)

    return record


class ShuffledAttention(TorchAttention):
    """Within a head's page the token varies fastest, so no row of vLLM's view is a token's."""

    fp8 = None

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        pages = self._by_token(kv_cache)
        blocks, offsets = slot_mapping // pages.shape[2], slot_mapping % pages.shape[2]
        pages[blocks, :, offsets, : self.head_size] = key
        pages[blocks, :, offsets, self.head_size :] = value

    def forward(self, layer, query, key, value, kv_cache, *args, **kwargs):
        return super().forward(layer, query, key, value, self._by_token(kv_cache), *args, **kwargs)

    @staticmethod
    def _by_token(cache):
        if not cache.numel():  # a profiling run has none
            return cache
        blocks, heads, tokens, channels = cache.shape
        return cache.view(blocks, heads, channels, tokens).mT


class ShuffledBackend(TorchBackend):
    @staticmethod
    def get_impl_cls():
        return ShuffledAttention


DraftModelSpeculator.sample_draft = recording(DraftModelSpeculator.sample_draft)
if os.environ.get("SHUFFLED_PAGES"):
    AltKVCpuPlatform.get_attn_backend_cls = lambda *_, **__: f"{__name__}.ShuffledBackend"
