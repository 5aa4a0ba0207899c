"""A cache's layers in a form that `plan` and the connector share, though their names differ."""

from altkv.core.groups import StateSpec, groups_of


def shapes_of(spec):
    """What each of a cache's layers keeps over all ranks, whatever its name and its blocks."""
    shapes = []
    for group in groups_of(spec):
        if isinstance(group, StateSpec):
            parts = [(part, part.block_size) for part in group.section_specs]
        else:
            parts = [(group, group.window or group.attention_chunk)]
        shape = [(p.dtype, p.kv_heads, p.widths, p.tokens_per_slot, rows) for p, rows in parts]
        shapes += [str(shape)] * group.layers
    return sorted(shapes)
