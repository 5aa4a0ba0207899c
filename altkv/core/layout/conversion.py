"""A change of number format or of scale, as kernels are told of it."""

from typing import NamedTuple


class Conversion(NamedTuple):
    """Each value becomes `float32(x) * source scale / target scale`, each step rounded to float32.

    The result is rounded to the target's nearest value, ties to even. fp8 is first clamped to its
    finite range, and the wider formats overflow to infinity. NaN stays NaN. Where the dtypes are
    the same and a head's two scales are equal, its bits are copied instead, so what a head becomes
    never depends on which others move with it.
    """

    source: str  # altkv's name for a float dtype
    target: str
    source_scales: tuple[float, ...]  # float32 values, flat from [part, layer, head]
    target_scales: tuple[float, ...]

    @property
    def scales(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The source's and then the target's."""
        return self.source_scales, self.target_scales
