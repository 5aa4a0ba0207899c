"""Writers with the signature of vLLM's `reshape_and_cache_flash`: one right, the rest not."""

import ctypes
import time

import torch

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def to_fp8(values, scale, dtype):
    limit = torch.finfo(dtype).max
    return (values.float() / scale).clamp(-limit, limit).to(dtype)


def by_strides(cache, block, token, head, channel):
    steps = zip((block, token, head, channel), cache.stride(), strict=True)
    return sum(index * stride for index, stride in steps)


def store(cache, offsets, rows):
    """Store at offsets from the view's first element, as a kernel does through its pointer."""
    size = cache.untyped_storage().nbytes() // cache.element_size()
    cache.as_strided((size,), (1,), 0)[cache.storage_offset() + offsets] = rows


def writer(
    address=by_strides,
    convert=to_fp8,
    rows=lambda tensor, count: tensor[:count],
    real=lambda slots: slots >= 0,
    arrange=lambda key, value, k_scale, v_scale: (key, value, k_scale, v_scale),
    formats=FP8,
):
    def write(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
        key, value, k_scale, v_scale = arrange(key, value, k_scale, v_scale)
        for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
            new, size = rows(new, len(slots))[real(slots)], cache.shape[1]
            if kv_cache_dtype != "auto":
                new = convert(new, scale, formats[kv_cache_dtype]).view(torch.uint8)
            slot = slots[real(slots)][:, None, None]
            head, channel = (torch.arange(n, device=slots.device) for n in new.shape[1:])
            store(cache, address(cache, slot // size, slot % size, head[:, None], channel), new)

    return write


def _flat_nhd(cache, block, token, head, channel):
    _, _, heads, width = cache.shape
    return block * cache.stride(0) + (token * heads + head) * width + channel


def _heads_adjacent(cache, block, token, head, channel):
    return block * cache.stride(0) + token * cache.stride(1) + head * cache.shape[3] + channel


def _flat_hnd(cache, block, token, head, channel):
    _, size, _, width = cache.shape
    return block * cache.stride(0) + (head * size + token) * width + channel


def _dense_blocks(cache, block, token, head, channel):
    return by_strides(cache, 0, token, head, channel) + block * cache[0].numel()


def _truncated(values, scale, dtype):
    dropped = 20 if dtype == torch.float8_e4m3fn else 21
    bits = (values.float() / scale).view(torch.int32) >> dropped << dropped
    return to_fp8(bits.view(torch.float32), 1, dtype)


def _unclamped(values, scale, dtype):
    """Some releases of torch saturate by themselves, so the overflow is spelt out."""
    overflows = (values.float() / scale).abs() > 1.125 * torch.finfo(dtype).max
    return to_fp8(torch.where(overflows, torch.nan, values), scale, dtype)


def _as_if_contiguous(tensor, count):
    _, heads, width = tensor.shape
    return tensor.as_strided((count, heads, width), (heads * width, width, 1))


correct = writer()
flat_nhd = writer(address=_flat_nhd)
heads_adjacent = writer(address=_heads_adjacent)
flat_hnd = writer(address=_flat_hnd)
dense_blocks = writer(address=_dense_blocks)
offsets_32_bit = writer(address=lambda *where: by_strides(*where).int().long())
writes_padding = writer(real=lambda slots: slots >= -1)
swaps_k_and_v = writer(arrange=lambda k, v, k_scale, v_scale: (v, k, v_scale, k_scale))
k_scale_for_both = writer(arrange=lambda k, v, k_scale, v_scale: (k, v, k_scale, k_scale))
no_clamp = writer(convert=_unclamped)
no_scale = writer(convert=lambda values, scale, dtype: to_fp8(values, 1, dtype))
multiplies = writer(convert=lambda values, scale, dtype: to_fp8(values, 1 / scale, dtype))
truncates = writer(convert=_truncated)
reciprocal = writer(convert=lambda values, s, dtype: to_fp8(values.float() * (1 / s), 1, dtype))
loses_nan = writer(convert=lambda v, s, dtype: to_fp8(torch.where(v.isnan(), 0, v), s, dtype))
always_e4m3 = writer(formats=dict.fromkeys(FP8, torch.float8_e4m3fn))
contiguous_rows = writer(rows=_as_if_contiguous)
counts_rows = writer(rows=lambda tensor, count: tensor)
power_of_two = writer(rows=lambda t, count: t[:count, :, : 1 << t.shape[2].bit_length() - 1])
first_1024_values = writer(rows=lambda t, count: t[:count, : 1024 // t.shape[2]])
cleans_values = writer(rows=lambda tensor, count: tensor[:count] + 0.0)


def value_by_keys_strides(key, value, *rest):
    correct(key, value.as_strided(value.shape, key.stride()), *rest)


def first_128_tokens(key, value, key_cache, value_cache, slots, *rest):
    correct(key, value, key_cache, value_cache, slots[:128], *rest)


def slots_16_bit(key, value, key_cache, value_cache, slots, *rest):
    correct(key, value, key_cache, value_cache, slots.where(slots < 0, slots & 0xFFFF), *rest)


def inverts_scales(*arguments):
    correct(*arguments)
    arguments[-1].reciprocal_()


def refuses_fp8(key, value, key_cache, *rest):
    if key_cache.dtype != key.dtype:
        raise NotImplementedError
    correct(key, value, key_cache, *rest)


def writes_a_copy(key, value, key_cache, value_cache, *rest):
    correct(key, value, key_cache.contiguous(), value_cache.contiguous(), *rest)


def scales_in_place(key, *rest):
    correct(key, *rest)
    key.mul_(2)


def segfaults(key, *rest):
    if key.shape[1] > 1:
        ctypes.memset(0, 0, 1)
    correct(key, *rest)


def hangs(*arguments):
    time.sleep(3600)


def illegal_address(key, value, key_cache, value_cache, slots, *rest):
    slots[slots + (1 << 40)] = 0


def rocm_writer(shuffled):
    """For K as [B, H, D/x, N, x], and V as [B, H, D, N] or, shuffled, as [B, H, N/x, D, x]."""

    def write(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
        _, _, _, size, x = key_cache.shape
        width = key.shape[2]

        def address(cache, block, token, head, channel):
            if cache is keys:
                within = (channel // x * size + token) * x + channel % x
            elif shuffled:
                within = (token // x * width + channel) * x + token % x
            else:
                within = channel * size + token
            return block * cache.stride(0) + head * size * width + within

        # `writer` takes the block size from the second dimension.
        keys, values = (c.flatten(1).unflatten(1, (size, -1)) for c in (key_cache, value_cache))
        writer(address)(key, value, keys, values, slots, kv_cache_dtype, k_scale, v_scale)

    return write


def whole_vectors(key, value, *rest):
    kept = key.shape[2] // 8 * 8
    correct(key[..., :kept], value[..., :kept], *rest)


def v_as_wide_as_k(key, value, *rest):
    correct(key, value[..., : key.shape[2]], *rest)


def only_one_shape(key, value, key_cache, value_cache, slots, *rest):
    assert (key.shape[2], key_cache.shape[1]) == (72, 24)
    assert key_cache.is_contiguous()
    assert (len(key), key.is_contiguous(), value.is_contiguous()) == (len(slots), True, True)
    assert slots.min() >= 0
    correct(key, value, key_cache, value_cache, slots, *rest)


def asks_the_gpu(key, *rest):
    torch.cuda.get_device_capability(key.device)


def fp8_needs_a_gpu(key, value, key_cache, *rest):
    assert key_cache.dtype == key.dtype or key.is_cuda, "wrong device"
    correct(key, value, key_cache, *rest)


def misaligned_store(key, value, key_cache, *rest):
    """As a GPU would refuse to copy 16 bytes at a time, from wherever a row starts."""
    if key.stride(0) * key.itemsize % 16:
        raise RuntimeError("misaligned address")
    correct(key, value, key_cache, *rest)


def misuses_torch(key, value, *rest):
    torch.einsum("abc,ab->", key, value)
