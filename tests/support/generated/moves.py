"""Steps that only move elements, by fixed amounts or by arithmetic on shapes."""

import numpy as np
from onnx import TensorProto, numpy_helper


def sliced(g, x, start, stop, axis, step=1):
    if g.opset < 10:
        return g.aside("Slice", x, starts=[start], ends=[stop], axes=[axis])
    return g.aside("Slice", x, [start], [stop], [axis], [step])


def size(g, x, axis):
    """`x.size(axis)`, as a scalar."""
    return g.aside("Gather", g.aside("Shape", x), axis % g.data[x].ndim, axis=0)


def sizes(g, *items):
    """A shape from integers and the names of scalars."""
    pieces = [g.along("Unsqueeze", each, [0]) if isinstance(each, str) else [each] for each in items]
    return g.aside("Concat", *pieces, axis=0)


def filled(g, shape, value):
    return g.aside("ConstantOfShape", shape, value=numpy_helper.from_array(np.float32([value])))


def concat(g, x):
    return g.op("Concat", x, *(g.twin(x) for _ in range(g.pick(0, 1, 1, 1, 2))), axis=g.axis(x))


def pad(g, x):
    dimensions, first = g.data[x].ndim, g.pick(1, 2, 2, 2)
    pads = [g.pick(0, 1, 1, 2, -1) * (axis % dimensions >= first) for axis in range(2 * dimensions)]
    value, mode = g.pick(None, None, 0.0, 1.5), g.pick("constant", "constant", "reflect", "edge")
    if g.opset < 11:
        return g.op("Pad", x, pads=pads, value=value, mode=mode)
    return g.op("Pad", x, pads, *([] if value is None else [value]), mode=mode)


def resize(g, x):
    g.shape(x, 4)
    scales, mode = [1.0, 1.0, g.pick(2.0, 0.5, 1.5), 2.0], g.pick("nearest", "linear")
    if g.opset < 9:
        return g.op("Upsample", x, scales=scales, mode=mode)
    if g.opset < 11:
        return g.op("Upsample" if g.opset == 9 else "Resize", x, scales, mode=mode)
    unused, frame = np.zeros(0) if g.opset < 13 else "", g.pick(None, "asymmetric", "align_corners")
    amounts, rounding = [scales], g.pick(None, "floor")
    if g.opset < 13 and mode == "nearest" and g.chance(0.5):
        frame, rounding = "tf_half_pixel_for_nn", "floor"
    if g.chance(0.3):
        amounts = [unused, g.aside("Concat", sliced(g, g.aside("Shape", x), 0, 2, 0), [7, 8], axis=0)]
    return g.op("Resize", x, unused, *amounts, mode=mode, coordinate_transformation_mode=frame, nearest_mode=rounding)


def split(g, x):
    axis = g.axis(x)
    whole = g.shape(x)[axis]
    parts = [whole // 2, whole - whole // 2]
    if g.chance(0.3):
        return g.op("Split", x, outputs=2, axis=axis, num_outputs=2 if g.opset >= 18 else None)
    if g.opset < 13:
        return g.op("Split", x, outputs=2, axis=axis, split=parts)
    return g.op("Split", x, parts, outputs=2, axis=axis)


def cut(g, x):
    start, stop, step = g.pick((0, 2, 1), (1, 99, 1), (0, 99, 2), (-1, -99, -1), (-3, -1, 1))
    return g.activation(sliced(g, x, start, stop, g.axis(x), step))


def chunk(g, x):
    """The first half, whose end is computed."""
    axis = g.axis(x)
    return g.op("Slice", x, [0], sizes(g, g.aside("Div", g.aside("Add", size(g, x, axis), 1), 2)), [axis])


def gather(g, x):
    return g.op("Gather", x, g.pick(0, [g.pick(0, -1, 1) for _ in range(3)]), axis=g.axis(x))


def transpose(g, x):
    others = list(range(1, g.data[x].ndim))
    return g.op("Transpose", x, perm=[0, *g.random.sample(others, len(others))])


def shuffle(g, x):
    _, channels, *sides = g.shape(x, 4)
    groups = g.op("Reshape", x, [0, 2, channels // 2, *sides])
    return g.op("Reshape", g.op("Transpose", groups, perm=[0, 2, 1, 3, 4]), [0, channels, *sides])


def reshape(g, x):
    shape = g.shape(x)
    return g.op("Reshape", x, g.pick([0, -1], [0, 0, -1], [-1, *shape[:0:-1]], [0, -1, 2, shape[-1]]))


def view(g, x):
    rest = g.pick([], [1], [-1], [-1, 1][: g.data[x].ndim - 1])
    return g.op("Reshape", x, sizes(g, size(g, x, 0), -1, *(size(g, x, axis) for axis in rest)))


def positions(g, x):
    """Adds a ramp, or rows of a table, as far as `x` reaches."""
    *_, count, width = g.shape(x, 3, 4)
    steps = g.aside("Range", 0, size(g, x, -2), 1)
    if g.chance(0.5):
        return g.op("Add", x, g.aside("Gather", g.weight(count + 3, width, fan_in=4), steps))
    ramp = g.aside("Sin", g.along("Unsqueeze", g.aside("Cast", steps, to=TensorProto.FLOAT), [1]))
    return g.op("Add", x, g.aside("Expand", ramp, g.aside("Shape", x)))


def prepend(g, x):
    """A class token, or a constant row."""
    rest = g.shape(x)[2:]
    shape = sizes(g, size(g, x, 0), 1, *rest)
    first = g.aside("Expand", g.normal(1, 1, *rest), shape) if g.chance(0.5) else filled(g, shape, g.pick(0, 1))
    return g.op("Concat", first, x, axis=1)


def move(g, x):
    match g.pick("Flatten", "Identity", "Dropout", "Squeeze", "Unsqueeze", "Tile", "Expand", "DepthToSpace"):
        case "Squeeze" | "Unsqueeze" as op:
            return g.activation(g.along(op, x, [g.axis(x)]))
        case "Tile":
            return g.op("Tile", x, [1, *(g.pick(1, 2) for _ in g.shape(x)[1:])])
        case "Expand":
            return g.op("Expand", x, [3 if length == 1 else 1 for length in g.shape(x)])
        case "DepthToSpace":
            return g.op("DepthToSpace", x, blocksize=2, mode=g.pick(None, "DCR", "CRD"))
        case op:
            return g.op(op, x)


STEPS = {
    **dict.fromkeys([split, cut, chunk, gather, transpose, shuffle, reshape, view, positions, prepend], 1),
    **dict.fromkeys([resize, concat, pad, move], 2),
}
