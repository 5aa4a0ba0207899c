"""Tokens from one cache to another, every layer in one launch. It also packs and unpacks."""

import triton
import triton.language as tl

from altkv.triton_kernels.addressing import across_rows, as_bits, tile_offsets, token_and_head
from altkv.triton_kernels.checksum import add_rows, weigh
from altkv.triton_kernels.floats import convert


@triton.jit
def load_slots(
    blocks: tl.tensor, position: tl.tensor, mask: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """The int64 slot of each position along a block table."""
    position = position.to(tl.uint32).to(tl.uint64)
    block = tl.load(blocks + position // BLOCK_SIZE, mask=mask, other=0)
    return block * BLOCK_SIZE + (position % BLOCK_SIZE).to(tl.int64)


@triton.jit
def by_columns(tile: tl.tensor, ENABLED: tl.constexpr) -> tl.tensor:
    """Flatten a tile by columns, so that neighbouring threads take neighbouring rows.

    Which axis of a two-dimensional tile they would lie along differs among Triton's releases.
    """
    return tl.reshape(tl.trans(tile), (tile.numel,)) if ENABLED else tile


# Nothing that varies from one request to the next is specialised on, so none causes a compile.
@triton.jit(
    do_not_specialize=[
        "src_skipped",
        "dst_skipped",
        "num_rows",
        "num_dst_rows",
        "src_step",
        "dst_step",
    ],
    do_not_specialize_on_alignment=[
        "starts",
        "src_blocks",
        "dst_blocks",
        "scales",
        "total",
        "position",
    ],
)
def reshard_kernel(
    src: tl.tensor,
    dst: tl.tensor,
    starts: tl.tensor,  # [src/dst, part, layer]: offsets from `src` and `dst`, in units of ALIGN
    src_blocks: tl.tensor,
    dst_blocks: tl.tensor,
    scales: tl.tensor,  # with CAST: [part, layer, head, source/target]
    total: tl.tensor,  # where to add the checksum, or None
    position: tl.tensor,  # with `total`: as in `add_rows`
    src_skipped: tl.int32,  # positions of the first block that come before the first token
    dst_skipped: tl.int32,
    num_rows: tl.int32,  # tokens times heads
    num_dst_rows: tl.int32,  # with PADS: those past `num_rows` are zeroed
    src_step: tl.int64,  # where a block is one token: its stride, in units of `SRC.block`
    dst_step: tl.int64,
    SRC: tl.constexpr,  # each side's `Strides`
    DST: tl.constexpr,
    SRC_BLOCK_SIZE: tl.constexpr,
    DST_BLOCK_SIZE: tl.constexpr,
    PARTS: tl.constexpr,  # which parts of a page these are
    JOINED: tl.constexpr,  # the channel at which a row goes on into the next part, or None
    CAST: tl.constexpr,  # a `CastSpec`, or None to copy bits
    PACKING: tl.constexpr,  # whether the checksum is of what is stored, not of what is loaded
    PADS: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ONE_HEAD: tl.constexpr,  # whether a tile is tokens of one head, or all heads of fewer tokens
    FLAT: tl.constexpr,  # whether a tile's rows are consecutive pieces of the cache's rows
) -> None:
    """Move one tile of each part, in the layer that the grid's third axis gives."""
    if ONE_HEAD:
        tile_column = tl.program_id(1)
        token = tl.program_id(0) // SRC.head.size * ROWS + tl.arange(0, ROWS)
        head = tl.full((ROWS,), tl.program_id(0) % SRC.head.size, tl.int32)
        row = token * SRC.head.size + head
    else:
        # Programs that share a row run together, so that its bytes go to memory together.
        ACROSS: tl.constexpr = (SRC.channel.size + CHANNELS - 1) // CHANNELS
        program = tl.program_id(0) + (tl.program_id(1) * tl.num_programs(0) if ACROSS > 1 else 0)
        if FLAT:
            piece = (program % ACROSS * ROWS + tl.arange(0, ROWS)).to(tl.uint32)
            row = program // ACROSS * ROWS + (piece // ACROSS).to(tl.int32)
            tile_column = (piece % ACROSS).to(tl.int32)[:, None]
        else:
            row = program // ACROSS * ROWS + tl.arange(0, ROWS)
            tile_column = program % ACROSS
        token, head = token_and_head(row, SRC.head.size)
    channel = tile_column * CHANNELS + tl.arange(0, CHANNELS)
    if CAST is not None:  # a thread stores the values that it loaded, whatever their two sizes
        channel = tl.max_contiguous(channel, min(ALIGN, CHANNELS))
    layer, layers = tl.program_id(2), tl.num_programs(2)

    present = row < num_rows
    mask = present[:, None] & across_rows(channel < SRC.channel.size)
    stored, dst_mask = present, mask
    if PADS:
        stored = row < num_dst_rows
        dst_mask = stored[:, None] & across_rows(channel < SRC.channel.size)
    src_slot = load_slots(src_blocks, src_skipped + token, present, SRC_BLOCK_SIZE)
    dst_slot = load_slots(dst_blocks, dst_skipped + token, stored, DST_BLOCK_SIZE)
    if SRC.token.size == 1:
        src_slot *= src_step
    if DST.token.size == 1:
        dst_slot *= dst_step
    SRC_BY_COLUMNS: tl.constexpr = ONE_HEAD and SRC.channel.stride > 1
    DST_BY_COLUMNS: tl.constexpr = ONE_HEAD and DST.channel.stride > 1
    source = as_bits(src) + by_columns(tile_offsets(src_slot, head, channel, SRC), SRC_BY_COLUMNS)
    target = as_bits(dst) + by_columns(tile_offsets(dst_slot, head, channel, DST), DST_BY_COLUMNS)

    # All parts are loaded first, so that they wait for memory together.
    loaded: tl.tuple = ()
    scale_pairs: tl.tuple = ()
    for part in tl.static_range(len(PARTS)):
        src_start = tl.load(starts + part * layers + layer) * ALIGN
        dst_start = tl.load(starts + (len(PARTS) + part) * layers + layer) * ALIGN
        # What is masked is the padding, and must add nothing to the checksum.
        other = 0 if PADS or total is not None else None
        loaded += (
            (tl.load(source + src_start, by_columns(mask, SRC_BY_COLUMNS), other), dst_start),
        )
        if CAST is not None:
            pair = scales + 2 * ((part * layers + layer) * SRC.head.size + head)
            scale_pairs += ((tl.load(pair)[:, None], tl.load(pair + 1)[:, None]),)

    weighed = tl.full((ROWS, CHANNELS), 0, tl.uint64)
    for part in tl.static_range(len(PARTS)):
        bits, dst_start = loaded[part]
        if SRC_BY_COLUMNS:
            bits = tl.trans(tl.reshape(bits, (CHANNELS, ROWS)))
        new = bits
        if CAST is not None:
            new = convert(bits, scale_pairs[part][0], scale_pairs[part][1], CAST)
        if total is not None:
            weighed += weigh(new if PACKING else bits, channel, PARTS[part], JOINED)
        tl.store(
            target + dst_start,
            by_columns(new, DST_BY_COLUMNS),
            by_columns(dst_mask, DST_BY_COLUMNS),
        )
    if total is not None:
        add_rows(total, position, weighed, row, layer)
