"""The fused kernel for the usual batch: uint8 RGB in channels_last, four pixels (a quad) at a time.

A quad is three 32-bit words, so it takes a third of the loads that bytes would. fused.py launches these
kernels where they apply, and its own give the same values for any other batch.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from shardkit.device import ops

TOP, LEFT, FLIP, GRAY, ORDER, FACTOR, COLUMNS = map(
    tl.constexpr, (ops.TOP, ops.LEFT, ops.FLIP, ops.GRAY, ops.ORDER, ops.FACTOR, ops.COLUMNS)
)
CONTRAST, SATURATION = tl.constexpr(ops.CONTRAST), tl.constexpr(ops.SATURATION)
RED, GREEN, BLUE = map(tl.constexpr, ops.LUMA)

BLOCK = tl.constexpr(256)  # quads that a program holds
PIECES = tl.constexpr(8)  # programs that share an image's mean


@triton.jit
def sum_quads(sums, images, draws, quads, across, image_step, row_step, scale, JITTERS: tl.constexpr):
    """Sums each crop's grey as contrast will find it. A crop has `quads` in all, and `across` in a row."""
    # The last image goes first, so that the first ones are still in the cache for `convert_quads`.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    index, piece = program // PIECES, program % PIECES
    words, draw = _words(images, index, image_step), draws + index * COLUMNS
    corner, earlier = _corner(draw, row_step), 0
    for i in tl.static_range(1, JITTERS):
        earlier = tl.where(tl.load(draw + ORDER + i) == CONTRAST, i, earlier)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(piece * BLOCK, quads, PIECES * BLOCK):
        y, x = _position(start, quads, across)
        red, green, blue = _read(words, corner + y * row_step + 12 * x, scale, False)
        for i in tl.static_range(JITTERS - 1):
            if i < earlier:
                red, green, blue = _jitter(red, green, blue, draw + i, 0.0)
        total += tl.where(start + tl.arange(0, BLOCK) < quads, tl.sum(_luma(red, green, blue), 1), 0.0)
    tl.store(sums + program, tl.sum(total))


@triton.jit
def convert_quads(
    out, sums, images, draws, quads, across, image_step, row_step, scale, JITTERS: tl.constexpr,
    red_gain, green_gain, blue_gain, red_bias, green_bias, blue_bias, DENSE: tl.constexpr,
):  # fmt: skip
    """DENSE says that the pixels are read in the order that they lie in, with no gap."""
    blocks = (quads + BLOCK - 1) // BLOCK
    index, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    corner, flip, mean = 0, False, 0.0
    if draws is not None:
        draw = draws + index * COLUMNS
        corner, flip = _corner(draw, row_step), tl.load(draw + FLIP) > 0
    if DENSE:
        at = 12 * tl.minimum(start + tl.arange(0, BLOCK), quads - 1)
    else:
        y, x = _position(start, quads, across)
        at = corner + y * row_step + 12 * tl.where(flip, across - 1 - x, x)
    red, green, blue = _read(_words(images, index, image_step), at, scale, DENSE)
    if sums is not None:
        for i in tl.static_range(PIECES):
            mean += tl.load(sums + index * PIECES + i)
        mean /= 4 * quads
    if draws is not None:
        for i in tl.static_range(JITTERS):
            red, green, blue = _jitter(red, green, blue, draw + i, mean)
        if tl.load(draw + GRAY) > 0:
            red = _luma(red, green, blue)
            green, blue = red, red
        if flip:
            red, green, blue = _mirrored(red), _mirrored(green), _mirrored(blue)
    out += (index.to(tl.int64) * quads + start) * 12
    red, green = red * red_gain + red_bias, green * green_gain + green_bias
    _write(out, tl.minimum(quads - start, BLOCK), red, green, blue * blue_gain + blue_bias)


@triton.jit
def _words(images, index, image_step):
    return (images + index.to(tl.int64) * image_step).to(tl.pointer_type(tl.uint32))


@triton.jit
def _corner(draw, row_step):
    return tl.load(draw + TOP).to(tl.int32) * row_step + tl.load(draw + LEFT).to(tl.int32) * 3


@triton.jit
def _position(start, quads, across):
    """Each quad's row, and its place in the row. Past the end the last quad repeats, which saves a mask."""
    quad = tl.minimum(start + tl.arange(0, BLOCK), quads - 1)
    y = (quad.to(tl.uint32) // tl.cast(across, tl.uint32)).to(tl.int32)
    return y, quad - y * across


@triton.jit
def _read(words, at, scale, ALIGNED: tl.constexpr):
    """The quads that start at these byte offsets, as three (BLOCK, 4) tensors of floats."""
    first = words + (at >> 2)
    a, b, c = tl.load(first), tl.load(first + 1), tl.load(first + 2)
    if not ALIGNED:
        d, shift = tl.load(words + ((at + 11) >> 2)), ((at & 3) * 8).to(tl.uint64)
        a = (_pair(a, b) >> shift).to(tl.uint32)
        b = (_pair(b, c) >> shift).to(tl.uint32)
        c = (_pair(c, d) >> shift).to(tl.uint32)
    red = _low_byte(_four(a, a >> 24, b >> 16, c >> 8))
    green = _low_byte(_four(a >> 8, b, b >> 24, c >> 16))
    blue = _low_byte(_four(a >> 16, b >> 8, c, c >> 24))
    return red * scale, green * scale, blue * scale


@triton.jit
def _low_byte(x):
    return (x & 255).to(tl.float32)


@triton.jit
def _write(out, count, red, green, blue):
    """Stores `count` quads.

    A thread that stored its own quad would fill only part of each memory sector. So the values are packed
    into 64-bit units, padded to a power of two a quad, and put in order by a gather through shared memory.
    """
    kind = out.dtype.element_ty
    r0, r1, r2, r3 = _apart(red.to(kind))
    g0, g1, g2, g3 = _apart(green.to(kind))
    b0, b1, b2, b3 = _apart(blue.to(kind))
    a, b, c = _pair(r0, g0), _pair(b0, r1), _pair(g1, b1)
    d, e, f = _pair(r2, g2), _pair(b2, r3), _pair(g3, b3)
    if kind.primitive_bitwidth == 16:
        padded = _four(_pair(a, b), _pair(c, d), _pair(e, f), _pair(e, f))
    else:
        padded = tl.join(_four(a, c, e, e), _four(b, d, f, f))
    PADDED: tl.constexpr = kind.primitive_bitwidth // 4
    USED: tl.constexpr = PADDED * 3 // 4
    unit = tl.arange(0, PADDED * BLOCK)
    source = tl.minimum(
        unit + (unit.to(tl.uint32) // USED).to(tl.int32) * (PADDED - USED), PADDED * BLOCK - 1
    )
    units = tl.gather(tl.reshape(padded, [PADDED * BLOCK]), source, 0)
    tl.store(out.to(tl.pointer_type(tl.uint64)) + unit, units, (unit < USED * BLOCK) & (unit < USED * count))


@triton.jit
def _pair(low, high):
    """The bits of two values, side by side in an integer of twice their width."""
    BITS: tl.constexpr = low.dtype.primitive_bitwidth
    NARROW: tl.constexpr = tl.uint16 if BITS == 16 else tl.uint32
    WIDE: tl.constexpr = tl.uint32 if BITS == 16 else tl.uint64
    return low.to(NARROW, bitcast=True).to(WIDE) | high.to(NARROW, bitcast=True).to(WIDE) << BITS


@triton.jit
def _four(a, b, c, d):
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [BLOCK, 4])


@triton.jit
def _apart(x):
    even, odd = tl.split(tl.reshape(x, [BLOCK, 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _mirrored(x):
    a, b, c, d = _apart(x)
    return _four(d, c, b, a)


@triton.jit
def _luma(red, green, blue):
    return red * RED + green * GREEN + blue * BLUE


@triton.jit
def _jitter(red, green, blue, draw, mean):
    """Each jitter blends the image with something: black, its mean grey, or its own grey."""
    kind, factor = tl.load(draw + ORDER), tl.load(draw + FACTOR)
    if kind == SATURATION:
        red, green, blue = _blend(red, green, blue, factor, _luma(red, green, blue) * (1 - factor))
    else:
        red, green, blue = _blend(
            red, green, blue, factor, tl.where(kind == CONTRAST, (1 - factor) * mean, 0.0)
        )
    return red, green, blue


@triton.jit
def _blend(red, green, blue, factor, other):
    red, green, blue = red * factor + other, green * factor + other, blue * factor + other
    return tl.clamp(red, 0.0, 1.0), tl.clamp(green, 0.0, 1.0), tl.clamp(blue, 0.0, 1.0)
