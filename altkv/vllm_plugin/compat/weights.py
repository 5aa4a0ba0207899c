"""New weights in a running engine.

vLLM has no connector hook for them, and the scale tensors do not show a change to the host: a
reload writes them through `.data`, which torch does not count, or replaces them. But a reload ends
by calling `process_weights_after_loading` on each module that has one, whichever way it loaded.
That is between steps, so it may wait for the GPU.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from altkv.vllm_plugin.compat.engine import model_path
from altkv.vllm_plugin.compat.layers import LayerScales, layers_by_name, read_scales

POST_LOAD = "process_weights_after_loading"


class WeightLoad(NamedTuple):
    """One layer has new weights.

    Attributes:
        layer: Its name.
        scales: Its scales from now on, or None for a recurrent layer.
        model_path: The model's name or path, which a reload can change.
    """

    layer: str
    scales: LayerScales | None
    model_path: str


def watch_weights(
    vllm_config: Any, names: Iterable[str], on_load: Callable[[WeightLoad], None]
) -> None:
    """Call `on_load`, on the model's thread, whenever one of these layers has been loaded again."""
    layers = layers_by_name(vllm_config)

    def report(name: str) -> None:
        layer = layers[name]
        scales = read_scales(layer) if hasattr(layer, "_k_scale") else None
        on_load(WeightLoad(name, scales, model_path(vllm_config)))

    for name in names:
        _after_each_load(layers[name], partial(report, name))


def _after_each_load(layer: torch.nn.Module, callback: Callable[[], None]) -> None:
    post_load = getattr(layer, POST_LOAD, None)
    if post_load is None:
        # vLLM loads a layer in another order if it has this method, so a child gets it instead.
        child = torch.nn.Module()
        setattr(child, POST_LOAD, callback)
        layer.add_module("altkv_weight_watch", child)
        return

    def post_load_then_callback() -> None:
        post_load()  # this too can change the scales
        callback()

    setattr(layer, POST_LOAD, post_load_then_callback)
