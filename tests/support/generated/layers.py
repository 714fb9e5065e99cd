"""Steps with weights or windows, and the pictures that they start from."""

import math

import numpy as np
from onnx import TensorProto

from generated.arithmetic import batch_norm
from generated.draft import ROWS


def _picture_shape(g):
    sides = [g.pick(1, 4, 5, 6, 8) for _ in range(g.pick(0, 1, 1, 2, 2, 2, 2, 2, 3))]
    return ROWS, g.pick(1, 3, 3, 4, 6, 8, 16, 17), *sides


def picture(g):
    shape = _picture_shape(g)
    for _ in range(g.pick(1, 1, 1, 2)):
        name = g.input(g.normal(*shape) + g.pick(0, 0, 1), open_axes=(2, 3, 4), activation=True)
    return name


def pixels(g):
    codes = g.numbers.integers(0, 256, _picture_shape(g)).astype(g.pick(np.uint8, np.uint8, np.int32))
    real = g.aside("Cast", g.input(codes, open_axes=(2, 3, 4)), to=TensorProto.FLOAT)
    return g.op("Div", g.aside("Sub", real, 127.5) if g.chance(0.5) else real, 128.0)


def _window(g, sides, dilated=True):
    kernel = [g.pick(1, 2, 3, 3) for _ in sides] if g.chance(0.3) else [g.pick(1, 2, 3, 3)] * len(sides)
    found = {"kernel_shape": kernel, "strides": g.pick(None, None, [2] * len(sides), [g.pick(1, 2) for _ in sides])}
    if g.chance(0.2):
        return {**found, "auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    pads = g.pick(None, [k // 2 for k in kernel] * 2, [g.random.randrange(k) for k in kernel * 2])
    return {**found, "pads": pads, "dilations": [2] * len(sides) if dilated and g.chance(0.1) else None}


def conv(g, x):
    _, channels, *sides = g.shape(x, 3, 4, 5)
    group = g.pick(1, 1, 1, channels, 2 - channels % 2)
    out, window = g.pick(channels, channels, group * g.pick(1, 2, 3, 8)), _window(g, sides)
    shape = (channels // group, *window["kernel_shape"])
    window["kernel_shape"] = g.pick(None, window["kernel_shape"])
    return g.op("Conv", x, g.weight(out, *shape, fan_in=math.prod(shape)), *g.bias(out), group=group, **window)


def deconv(g, x):
    _, channels, *sides = g.shape(x, 3, 4)
    group, out = g.pick(1, 1, channels, 2 - channels % 2), g.pick(1, 2, 4)
    even = {"kernel_shape": [g.pick(2, 4)] * len(sides), "strides": [2] * len(sides)}
    window = g.pick(_window(g, sides), {**even, "pads": [g.pick(0, 1)] * 2 * len(sides)})
    weight = g.weight(channels, out, *window["kernel_shape"], fan_in=2 * channels / group)
    extra = [1] * len(sides) if window["strides"] == even["strides"] and g.chance(0.3) else None
    return g.op("ConvTranspose", x, weight, *g.bias(out * group), group=group, output_padding=extra, **window)


def gemm(g, x):
    x = x if g.data[x].ndim == 2 else g.op("Flatten", x)
    width, out, turned = g.shape(x)[1], g.pick(1, 5, 16), g.pick(0, 1)
    weight = g.weight(*((out, width) if turned else (width, out)), fan_in=width)
    bias = g.pick(g.bias(out), g.bias(out), g.bias(1, out), g.bias(1), [g.twin(x)])
    return g.op("Gemm", x, weight, *bias, transB=turned, alpha=g.pick(None, None, 0.5), beta=g.pick(None, 2.0))


def dense(g, x, out, stacked=()):
    width = g.shape(x)[-1]
    product = g.op("MatMul", x, g.weight(*stacked, width, out, fan_in=width))
    return g.op("Add", *g.random.sample([product, g.normal(out)], 2)) if g.chance(0.6) else product


def matmul(g, x):
    shape = g.shape(x)
    if len(shape) > 2 and g.chance(0.15):
        return g.op("MatMul", g.weight(g.pick(3, 8), shape[-2], fan_in=shape[-2]), x)
    return dense(g, x, g.pick(shape[-1], 1, 7, 16), shape[1:2] if len(shape) == 4 and g.chance(0.3) else ())


def einsum(g, x):
    """A product with a weight, over one axis of `x` or two."""
    shape, letters = g.shape(x), "abcde"[: g.data[x].ndim]
    summed, new = g.pick(letters[-1], letters[-1], letters[1], letters[1:][-2:]), g.pick("y", "y", "yz")
    sizes = {**dict(zip(letters, shape, strict=True)), "y": g.pick(shape[-1], 8), "z": 4}
    left = "..." + summed if letters.endswith(summed) and g.chance(0.3) else letters
    right = g.pick(summed + new, summed + new, new + summed, letters[1:] + new)
    weight = g.weight(*map(sizes.get, right), fan_in=math.prod(map(sizes.get, summed)))
    result = left.replace(summed, new)
    if g.chance(0.2):
        return g.op("Einsum", weight, x, equation=f"{right}, {left} -> {result}")
    return g.op("Einsum", x, weight, equation=f"{left},{right}->{result}")


def normed_layer(g, x):
    return g.pick(conv, conv, conv, deconv, gemm)(g, batch_norm(g, x))


def excite(g, x):
    gate = g.op(g.pick("Sigmoid", "HardSigmoid"), conv(g, g.op("GlobalAveragePool", x)))
    return g.op("Mul", *g.random.sample([x, gate], 2))


def pool(g, x):
    op = g.pick("MaxPool", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if op.startswith("Global"):
        return g.op(op, x)
    counted = g.pick(0, 1) if op == "AveragePool" else None
    window = _window(g, g.shape(x, 3, 4, 5)[2:], dilated=op == "MaxPool")
    return g.op(op, x, ceil_mode=g.pick(None, None, 0, 1), count_include_pad=counted, **window)


def recurrent(g, x):
    op, gates = g.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    weights = [g.weight(1, gates * 4, size, fan_in=2 * size) for size in (g.shape(x, 3)[-1], 4)]
    states = g.aside(op, g.aside("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=4)
    return g.op("Transpose", states, perm=[2, 0, 1, 3])


STEPS = {conv: 16, matmul: 4, gemm: 2, einsum: 2, normed_layer: 2, pool: 2, deconv: 1, excite: 1, recurrent: 1}
