"""MLA writers and gathers with vLLM's signatures: one of each is right, and the rest are not."""

import torch

from faulty_kernels import FP8, store, to_fp8


def by_strides(cache, block, token):
    return block * cache.stride(0) + token * cache.stride(1)


def _dense_blocks(cache, block, token):
    return block * cache[0].numel() + token * cache.stride(1)


def _dense_entries(cache, block, token):
    return block * cache.stride(0) + token * cache.shape[2]


def _in_32_bits(*where):
    return by_strides(*where).int().long()


def writer(
    address=by_strides,
    join=lambda kv_c, k_pe: (kv_c, k_pe),
    scales=lambda scale: (scale, scale),
    real=lambda slots: slots >= 0,
):
    def write(kv_c, k_pe, cache, slots, kv_cache_dtype, scale):
        parts = [part[: len(slots)][real(slots)] for part in join(kv_c, k_pe)]
        if kv_cache_dtype != "auto":
            scaled = zip(parts, scales(scale), strict=False)
            parts = [to_fp8(*pair, FP8[kv_cache_dtype]).view(torch.uint8) for pair in scaled]
        rows, slot, size = torch.cat(parts, 1), slots[real(slots), None], cache.shape[1]
        channels = torch.arange(rows.shape[1], device=rows.device)
        store(cache, address(cache, slot // size, slot % size) + channels, rows)

    return write


def _as_if_contiguous(kv_c, k_pe):
    return kv_c, k_pe.as_strided(k_pe.shape, (k_pe.shape[1], 1))


write = writer()
write_dense_blocks = writer(address=_dense_blocks)
write_dense_entries = writer(address=_dense_entries)
write_32_bit = writer(address=_in_32_bits)
write_rope_first = writer(join=lambda kv_c, k_pe: (k_pe, kv_c))
write_no_rope = writer(join=lambda kv_c, k_pe: (kv_c,))
write_contiguous_rope = writer(join=_as_if_contiguous)
write_unscaled_rope = writer(scales=lambda scale: (scale, 1))
write_padding = writer(real=lambda slots: slots >= -1)


def gatherer(
    address=by_strides,
    start=lambda starts, size: starts,
    table=lambda tables: tables,
    convert=lambda values, scale: values.float() * scale,
    formats=FP8,
    kept=lambda token, stop, size: token < stop,
):
    def gather(cache, dst, tables, cu_seq_lens, request, count, kv_cache_dtype, scale, starts):
        size = cache.shape[1]
        row = torch.arange(count, device=dst.device)
        first = start(starts, size)[request]
        token = first + row - cu_seq_lens[request]
        block = table(tables)[request, token // size].long()
        offsets = address(cache, block, token % size)[:, None]
        memory = cache.as_strided((cache.untyped_storage().nbytes() // cache.itemsize,), (1,), 0)
        rows = memory[cache.storage_offset() + offsets + torch.arange(dst.shape[1]).to(row)]
        if kv_cache_dtype != "auto":
            rows = convert(rows.view(formats[kv_cache_dtype]), scale).to(dst.dtype)
        keep = kept(token, first + cu_seq_lens.diff()[request], size)
        dst[row[keep]] = rows[keep]

    return gather


gather = gatherer()
gather_dense_blocks = gatherer(address=_dense_blocks)
gather_dense_entries = gatherer(address=_dense_entries)
gather_32_bit = gatherer(address=_in_32_bits)
gather_from_token_0 = gatherer(start=lambda starts, size: 0 * starts)
gather_aligned = gatherer(start=lambda starts, size: starts // size * size)
gather_first_table = gatherer(table=lambda tables: tables[:1].expand_as(tables))
gather_unscaled = gatherer(convert=lambda values, scale: values.float())
gather_as_e4m3 = gatherer(formats=dict.fromkeys(FP8, torch.float8_e4m3fn))
gather_full_blocks = gatherer(kept=lambda token, stop, size: token < stop // size * size)


def gather_clears_dst(cache, dst, *rest):
    gather(cache, dst.zero_(), *rest)
