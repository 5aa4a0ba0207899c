"""What `AltKVConnector` makes of vLLM's own model classes, and of the tensors that they would get.

`python -m paper_connector FOLDER...` takes and prints folders as `vllm_caches` does.
"""

import copy
import sys
from unittest import mock

import vllm_caches  # before vLLM

# isort: split
import torch
from layer_shapes import shapes_of
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
from vllm.v1.engine import core
from vllm.v1.worker import worker_base
from vllm.v1.worker.gpu import attn_utils

from altkv.vllm_plugin.caches import adopt_cache
from altkv.vllm_plugin.compat import layers as compat_layers
from altkv.vllm_plugin.compat.support import check_supported

BLOCKS = 2
CPU = torch.device("cpu")
UNIT_SCALES = compat_layers.LayerScales([1.0], [1.0])  # the meta device keeps no values


def adopted_spec(config):
    """Follow an engine's start-up from its loaded model to `register_kv_caches`."""
    current_platform.update_block_size_for_backend(config)
    layers = [attn_utils.get_kv_cache_layer_configs(config)]
    if (size := core.resolve_mamba_block_size(config, layers)) is not None:
        config.cache_config.mamba_block_size = size
        layers = [attn_utils.get_kv_cache_layer_configs(config)]
    layouts = worker_base.WorkerBase.get_supported_kv_cache_layouts(mock.Mock(vllm_config=config))
    layout = core.resolve_kv_cache_layout(config, [layouts], list(layers[0].values()))
    config.cache_config.kv_cache_layout = layout.name
    groups = core.get_global_kv_cache_groups(config, layers)
    plan = get_kv_cache_config_from_groups(config, groups, BLOCKS)
    plan.kv_cache_layout = layout.name
    check_supported(config, plan)

    runners_plan = copy.deepcopy(plan)  # which gains the layers that share another's cache
    # No metadata builder is made, as each would allocate on the GPU.
    with mock.patch.multiple(
        attn_utils, get_num_ubatches=lambda _: 0, get_attn_cg_support=mock.DEFAULT
    ):
        runners, _, kernel_blocks = attn_utils.init_attn_backend(runners_plan, config, CPU)
    tensors = attn_utils.init_kv_cache(
        config.compilation_config.static_forward_context,
        *(runners_plan, CPU, kernel_blocks, config),
        attn_groups=[runner for some in runners for runner in some],
        allocate=lambda size: torch.empty(size, dtype=torch.int8),
    )
    with mock.patch.object(compat_layers, "read_scales", return_value=UNIT_SCALES):
        return adopt_cache(config, plan, tensors, stage=0, tp_rank=0).cache.spec


if __name__ == "__main__":
    vllm_caches.main(sys.argv[1:], lambda config: {"shapes": shapes_of(adopted_spec(config))})
