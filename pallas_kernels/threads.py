"""What a Mosaic GPU kernel needs and Pallas lacks: an address and a mask for each thread.

Pallas reaches memory only by slices, of which all 128 threads take an equal share, with 32-bit
indices. Here each thread instead has one uint32 of every array, and a few inlined PTX instructions
load and store at any address.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from altkv.pallas_kernels.floats import Cast
from altkv.pallas_kernels.operands import Ref
from altkv.pallas_kernels.ptx_floats import conversion_ptx
from altkv.pallas_kernels.vectors import THREADS

Word = Any  # uint32, one for each thread or one for them all

_LAYOUT = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
_WORD = plgpu.ShapeDtypeStruct((THREADS,), jnp.uint32, layout=_LAYOUT)
_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}  # by bytes


class Wide(NamedTuple):
    """An address, or an offset in bytes. JAX has no 64-bit integers unless they are turned on."""

    low: Word
    high: Word


def index() -> Word:
    """Return each thread's number."""
    return _ptx("mov.u32 $0, %tid.x;", 1)[0]


def loop(count: Any, body: Callable[[Word], None]) -> None:
    """Call `body` with each number below `count`, which is the same for every thread."""
    trips = count.astype(jnp.int32)
    lax.fori_loop(np.int32(0), trips, lambda i, _: body(i.astype(jnp.uint32)), None)


def address(ref: Ref, *, written: bool = False) -> Wide:
    """Return where an array begins. Only if it is `written` may it be stored to."""
    # Before 0.12, jax cannot be told. It assumes a write, but ignores one to an input.
    access = {"write": written} if hasattr(plgpu.RefType, "write") else {}

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**access),), return_type=[_WORD, _WORD])
    def inlined(_: Any, memory: Any) -> list[Any]:
        pointer = llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(memory))
        return _assemble("mov.b64 {$0, $1}, $2;", 2, [pointer], "l")

    return Wide(*inlined(ref))


def offset(steps: Sequence[tuple[Word, int]]) -> Wide:
    """Return the sum of some counts, each times its stride in bytes."""
    lines = [".reg .b64 sum, count;", "mov.b64 sum, 0;"]
    for number, (_, stride) in enumerate(steps, 2):
        if stride >> 32:
            lines += [f"cvt.u64.u32 count, ${number};", f"mad.lo.u64 sum, count, {stride}, sum;"]
        elif stride:
            lines.append(f"mad.wide.u32 sum, ${number}, {stride}, sum;")
    lines.append("mov.b64 {$0, $1}, sum;")
    return Wide(*_ptx("\n".join(lines), 2, *(count for count, _ in steps)))


def add(left: Wide, right: Wide) -> Wide:
    """Return their sum."""
    text = ".reg .b64 a, b; mov.b64 a, {$2, $3}; mov.b64 b, {$4, $5};"
    return Wide(*_ptx(text + " add.u64 a, a, b; mov.b64 {$0, $1}, a;", 2, *left, *right))


def load(
    start: Wide, pieces: Sequence[int], size: int, mask: Any, *, prefetch: bool = False
) -> list[Word]:
    """Load `size` bytes from each of those offsets, and return them all packed into words.

    A thread whose `mask` is false touches no memory, and gets zeros. With `prefetch`, L2 also
    fetches the rest of each 128-byte line.
    """
    instruction = f"ld.global{'.L2::128B' * prefetch}.{_ACCESS[size]}"
    count = -(-len(pieces) * size // 4)
    lines = [*_addressed(count), *(f"mov.b32 ${word}, 0;" for word in range(count))]
    for number, piece in enumerate(pieces):
        word, byte = divmod(number * size, 4)
        target = _registers(word, size) if size >= 4 else f"part{number}"
        if size < 4:
            lines += [f".reg .b32 {target};", f"mov.b32 {target}, 0;"]
        lines.append(f"add.u64 at, start, {piece}; @on {instruction} {target}, [at];")
        if size < 4:
            lines.append(f"mad.lo.u32 ${word}, {target}, {1 << 8 * byte}, ${word};")
    return _ptx("\n".join(lines), count, *start, mask, ordered=True)


def load_table(start: Wide, pieces: Sequence[int]) -> list[Word]:
    """Load four words from each of those offsets in a small table that no kernel changes.

    Nothing else can start until they arrive, so L2 is asked to keep them for the next launch.
    """
    count = 4 * len(pieces)
    lines = [
        ".reg .b64 start, keep;",
        f"mov.b64 start, {{${count}, ${count + 1}}};",
        "createpolicy.fractional.L2::evict_last.b64 keep;",
    ]
    for number, piece in enumerate(pieces):
        words = _registers(4 * number, 16)
        lines.append(f"ld.global.L2::cache_hint.v4.b32 {words}, [start + {piece}], keep;")
    return _ptx("\n".join(lines), count, *start, ordered=True)


def store(start: Wide, pieces: Sequence[int], size: int, mask: Any, words: Sequence[Word]) -> None:
    """Store words as `load` would have loaded them, in the threads whose `mask` is true."""
    lines = _addressed(0)
    for number, piece in enumerate(pieces):
        word, byte = divmod(number * size, 4)
        source = _registers(3 + word, size)
        if byte:
            lines.append(f"shr.b32 part, {source}, {8 * byte};")
            source = "part"
        lines.append(f"add.u64 at, start, {piece}; @on st.global.{_ACCESS[size]} [at], {source};")
    _ptx("\n".join(lines), 0, *start, mask, *words, ordered=True)


def convert(words: Sequence[Word], count: int, scales: Sequence[Word], cast: Cast) -> list[Word]:
    """Convert the `count` values that `words` hold, under the scales of `cast.scales`."""
    return _ptx(*conversion_ptx(cast, count), *words, *scales)


def _addressed(first: int) -> list[str]:
    """Begin an access whose operands from `first` on are an address and a mask."""
    return [
        ".reg .b64 start, at; .reg .b32 part; .reg .pred on;",
        f"mov.b64 start, {{${first}, ${first + 1}}};",
        f"setp.ne.b32 on, ${first + 2}, 0;",
    ]


def _registers(first: int, size: int) -> str:
    names = ", ".join(f"${first + word}" for word in range(max(1, size // 4)))
    return f"{{{names}}}" if size > 4 else names


def _ptx(text: str, outputs: int, *inputs: Word, ordered: bool = False) -> list[Word]:
    """Run PTX in which `$0` and on are the outputs and then the inputs."""

    @plgpu.inline_mgpu(arg_types=(_LAYOUT,) * len(inputs), return_type=[_WORD] * outputs)
    def inlined(_: Any, *arrays: Any) -> list[Any]:
        values = [mgpu.utils.bitcast(array.registers.item(), _i32()) for array in arrays]
        return _assemble(text, outputs, values, "r" * len(values), ordered)

    return list(inlined(*map(_spread, inputs)))


def _spread(word: Word) -> Word:
    word = lax.convert_element_type(word, jnp.uint32)
    return word if word.shape else plgpu.layout_cast(lax.broadcast(word, (THREADS,)), _LAYOUT)


def _assemble(
    text: str, outputs: int, values: list[Any], kinds: str, ordered: bool = False
) -> list[Any]:
    """Emit inline assembly, and return its outputs as Mosaic's arrays."""
    fields = ", ".join(["i32"] * outputs)
    result_type = {0: "!llvm.void", 1: "i32"}.get(outputs, f"!llvm.struct<({fields})>")
    # An output may be written before the last input is read, so they must not share a register.
    constraints = ",".join(["=&r"] * outputs + list(kinds))
    result: Any = llvm.inline_asm(
        ir.Type.parse(result_type), values, f"{{ {text} }}", constraints, has_side_effects=ordered
    )
    words = (
        [result]
        if outputs == 1
        else [llvm.extractvalue(_i32(), result, [number]) for number in range(outputs)]
    )
    vector = ir.VectorType.get((1,), _i32())
    return [
        mgpu.FragmentedArray(
            _registers=np.array([mgpu.utils.bitcast(word, vector)], dtype=object),
            _layout=_LAYOUT.to_mgpu(),
            _is_signed=False,
        )
        for word in words
    ]


def _i32() -> Any:
    return ir.IntegerType.get_signless(32)
