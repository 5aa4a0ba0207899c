"""A Triton writer that is right on a GPU, and relies on the chip's cast to fp8.

After it come kernels that only raise, in each of the ways that Triton has.
"""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice

from faulty_kernels import FP8


@triton.jit
def write_token(rows, cache, slots, scale, row_stride, strides, shape, TILE: tl.constexpr):
    slot = tl.load(slots + tl.program_id(0))
    position = tl.arange(0, TILE)
    mask = (position < shape[2] * shape[3]) & (slot >= 0)
    values = tl.load(rows + tl.program_id(0) * row_stride + position, mask=mask)
    if scale is not None:
        values = tl.div_rn(values.to(tl.float32), tl.load(scale))
    place = slot // shape[1] * strides[0] + slot % shape[1] * strides[1]
    tl.store(cache + place + position // shape[3] * strides[2] + position % shape[3], values, mask)


def write(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
    for rows, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        fp8 = FP8.get(kv_cache_dtype)
        given = (rows, cache.view(fp8 or cache.dtype), slots, scale if fp8 else None)
        sizes = (rows.stride(0), cache.stride(), tuple(cache.shape))
        write_token[(len(slots),)](*given, *sizes, TILE=triton.next_power_of_2(rows[0].numel()))


@triton.jit
def bad_tile(rows):
    tl.load(rows + tl.arange(0, 3))


def raises_in_its_kernel(key, *rest):
    bad_tile[(1,)](key)


@triton.jit
def divide_by_other_means(rows, ASSEMBLY: tl.constexpr):
    values = tl.load(rows + tl.arange(0, 4)).to(tl.float32)
    if ASSEMBLY:
        tl.inline_asm_elementwise("rcp.rn.f32 $0, $1;", "=r,r", [values], tl.float32, True, 1)
    else:
        libdevice.div_rn(values, values)


def uses_assembly(key, *rest):
    divide_by_other_means[(1,)](key, True)


def uses_libdevice(key, *rest):
    divide_by_other_means[(1,)](key, False)


def autotunes(key, *rest):
    configs = [triton.Config({"ASSEMBLY": choice}) for choice in (False, True)]
    triton.autotune(configs, key=[])(divide_by_other_means)[(1,)](key)


@triton.JITFunction  # which is never interpreted
def bad_helper(rows):
    return tl.sum(tl.load(rows + tl.arange(0, 4)), axis=5)


@triton.JITFunction
def calls_a_bad_helper(rows):
    tl.store(rows, bad_helper(rows))


@triton.jit
def load_too_wide(rows):
    tl.store(rows, tl.load((rows + 1).to(tl.pointer_type(tl.int64))).to(tl.float32))


def misaligned_load(key, *rest):
    load_too_wide[(1,)](key)


def fails_to_compile(*arguments):
    """As at a launch on an H100, for which Triton can compile with no GPU."""
    source = triton.compiler.ASTSource(calls_a_bad_helper, {"rows": "*bf16"})
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
