"""What all engines must describe alike of recurrent state, though a model does not settle it."""

import math

# The heads, and the channels of one head, in each section of a conv state. Every rank has the whole
# of a section with one head.
ConvSections = tuple[tuple[int, int], ...]

SHORT_CONV_HEAD = 16  # channels. That conv has no heads, so this is only the finest cut under TP


def short_conv_sections(channels: int) -> ConvSections:
    """Return the one section of a short conv, as in LFM2, with this many channels in all."""
    head = math.gcd(channels, SHORT_CONV_HEAD)
    return ((channels // head, head),)
