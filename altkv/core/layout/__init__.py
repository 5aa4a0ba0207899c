"""Where each value of a KV cache lies in memory. Pure Python."""

from altkv.core.layout.conversion import Conversion
from altkv.core.layout.orders import PACKED, VLLM_LAYOUTS, Layout, Shape
from altkv.core.layout.stride_order import layout_from_stride_order, stride_order_of
from altkv.core.layout.strides import Axis, Part, Region, Slots, Strides

__all__ = [
    "PACKED",
    "VLLM_LAYOUTS",
    "Axis",
    "Conversion",
    "Layout",
    "Part",
    "Region",
    "Shape",
    "Slots",
    "Strides",
    "layout_from_stride_order",
    "stride_order_of",
]
