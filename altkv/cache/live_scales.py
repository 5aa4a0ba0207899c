"""A torch cache's scales as they are now, on the host and on the device."""

from typing import Any

import numpy as np
import torch

from altkv.cache.scales import Scale, Scales, scale_table
from altkv.core.spec import CacheSpec
from altkv.errors import AltKVError

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


class _HostWatch:
    """Sees any change to a tensor on the CPU, by comparing its bytes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._address = tensor.data_ptr()
        self._view = tensor.detach().view(_INTEGERS[tensor.element_size()]).numpy()
        self._bytes = self._view.tobytes()

    def changed(self) -> bool:
        # The address comes first: the view is valid only while the storage has not moved.
        return self._tensor.data_ptr() != self._address or self._view.tobytes() != self._bytes


class _DeviceWatch:
    """Sees the changes to a tensor on a GPU that torch counts, without waiting for the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._address = tensor.data_ptr()
        self._version = None if tensor.is_inference() else tensor._version

    def changed(self) -> bool:
        tensor = self._tensor
        if tensor.data_ptr() != self._address:
            return True
        return self._version is not None and tensor._version != self._version


class LiveScales:
    """Holds a cache's scales, and follows the tensors that they were given as.

    It is used on the thread that calls altkv.

    Attributes:
        table: On the host. It is read-only, and is replaced when a scale changes.
        on_device: For each layer, a tensor of K's scales and one of V's, so that a write uploads
            nothing. They change in place, since cached launches and CUDA graphs hold their
            addresses. It is None for a format that has no scales.
        layer_watches: For each layer, what tells whether its scales' tensors have changed.
    """

    def __init__(self, spec: CacheSpec, rank: int, table: Scales, device: torch.device) -> None:
        self._spec = spec
        self._rank = rank
        self._on_gpu = device.type == "cuda"
        self._given: tuple[Any, Any] = (None, None)
        self._watches: list[_HostWatch | _DeviceWatch] = []
        self.layer_watches: list[list[_HostWatch | _DeviceWatch]] = [[] for _ in table[0]]
        self.table = np.array(table)
        self.table.flags.writeable = False
        self.on_device: list[tuple[torch.Tensor, ...]] | None = None
        if spec.scaled:
            self._device_table = torch.tensor(table, device=device)
            self.on_device = [layer.unbind() for layer in self._device_table.unbind(1)]

    def set(self, k_scale: Scale, v_scale: Scale) -> None:
        """Take new scales, and follow the tensors among them. If they are refused, none changes."""
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise AltKVError(
                "a cache's scales cannot change while a CUDA graph is captured: "
                "call set_scales before the capture"
            )
        table = scale_table(self._spec, self._rank, k_scale, v_scale)
        if not np.array_equal(table, self.table):
            with torch.inference_mode():  # in which the device's table may have been made
                self._device_table.copy_(torch.tensor(table))
            self.table = table

        self._given = (_copy_all_but_tensors(k_scale), _copy_all_but_tensors(v_scale))
        watches = {id(tensor): _watch(tensor) for tensor in _tensors_in(self._given)}
        self._watches = list(watches.values())
        for layer, model_layer in enumerate(self._spec.stage_layers(self._rank)):
            entries = [self._entry(scale, layer, model_layer) for scale in self._given]
            self.layer_watches[layer] = [watches[id(tensor)] for tensor in _tensors_in(entries)]

    def current(self) -> Scales:
        """Return `table`, after reading the scales again if one of their tensors has changed."""
        for watch in self._watches:
            if watch.changed():
                self.set(*self._given)
                break
        return self.table

    def _entry(self, scale: Any, layer: int, model_layer: int) -> Any:
        """Narrow a list, which is over the model's layers or this rank's, to one layer."""
        if not isinstance(scale, list):
            return scale
        return scale[model_layer if len(scale) == self._spec.layers else layer]


def _watch(tensor: torch.Tensor) -> _HostWatch | _DeviceWatch:
    return _HostWatch(tensor) if tensor.device.type == "cpu" else _DeviceWatch(tensor)


def _copy_all_but_tensors(scale: Any) -> Any:
    if isinstance(scale, list | tuple):
        return [_copy_all_but_tensors(entry) for entry in scale]
    return scale if isinstance(scale, torch.Tensor) else np.array(scale, np.float32)


def _tensors_in(scale: Any) -> list[torch.Tensor]:
    if isinstance(scale, list | tuple):
        return [tensor for entry in scale for tensor in _tensors_in(entry)]
    return [scale] if isinstance(scale, torch.Tensor) else []
