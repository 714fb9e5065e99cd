"""Steps of transformers: embeddings, masks and attention."""

import numpy as np
from onnx import TensorProto

from generated.draft import ROWS, Unfit
from generated.layers import dense
from generated.moves import filled, size, sizes, sliced


def _embed(g, words, count, width):
    ids = g.input(g.numbers.integers(0, words, (ROWS, count)).astype(g.pick(np.int64, np.int64, np.int32)), [1])
    ids = g.aside("Cast", ids, to=TensorProto.INT64) if g.chance(0.2) else ids
    return g.op("Gather", g.weight(words, width, fan_in=1), ids, axis=g.pick(None, 0))


def sentence(g):
    return _embed(g, g.pick(16, 40), g.pick(1, 4, 5, 8), g.pick(8, 16, 16, 24, 32))


def embedding(g, x):
    return g.op("Add", x, _embed(g, g.pick(2, 16), *g.shape(x, 3)[1:]))


def tied_head(g, x):
    width = g.shape(x)[-1]
    gathered = [node.input[0] for node in g.nodes if node.op_type == "Gather" and node.input[0] in g.constants]
    if not (tables := [name for name in gathered if g.constants[name].shape[1:] == (width,)]):
        raise Unfit
    table, small = g.pick(*tables), g.op("Mul", x, width**-0.5)
    if g.data[x].ndim == 2:
        return g.op("Gemm", small, table, *g.bias(len(g.constants[table])), transB=1)
    turned = g.aside("Transpose", table, perm=g.pick(None, [1, 0])) if g.chance(0.5) else g.constants[table].T
    return g.op("MatMul", small, turned)


def _kept(g, count):
    """Which tokens are no padding."""
    return np.arange(count) < g.numbers.integers(1, count + 1, (ROWS, 1))


def _mask(g, scores):
    count = g.shape(scores)[-1]
    low = g.pick(-1e4, -np.inf, np.finfo(np.float16 if g.half else np.float32).min)
    kept = _kept(g, count)[:, None, None]
    match g.pick("none", "boolean", "additive", "integer", "causal"):
        case "boolean":
            return g.aside("Where", g.aside("Not", g.input(kept, [3])), low, scores)
        case "additive":
            return g.aside("Add", scores, g.input(np.where(kept, 0.0, low), [3]))
        case "integer":
            ones = g.along("Unsqueeze", g.input(kept[:, 0, 0].astype(np.int64), [1]), [1, 2])
            padding = g.aside("Sub", 1.0, g.aside("Cast", ones, to=TensorProto.FLOAT))
            return g.aside("Add", scores, g.aside("Mul", padding, -1e4 if np.isinf(low) else low))
        case "causal":
            rows, columns = size(g, scores, 2), size(g, scores, 3)
            now = g.along("Unsqueeze", g.aside("Range", g.aside("Sub", columns, rows), columns, 1), [1])
            ahead = g.aside("Greater", g.aside("Range", 0, columns, 1), now)
            return g.aside("Add", scores, g.aside("Where", ahead, filled(g, sizes(g, rows, columns), low), 0.0))
    return scores


def _heads(g, x, heads, depth):
    shape = sizes(g, size(g, x, 0), size(g, x, 1), heads, depth) if g.chance(0.5) else [0, 0, heads, depth]
    return g.op("Transpose", g.op("Reshape", x, shape), perm=[0, 2, 1, 3])


def _rotated(g, x):
    *_, count, depth = g.shape(x)
    angles = np.tile(np.arange(count)[:, None] * 0.5 ** np.arange(depth // 2), 2)
    first, second = sliced(g, x, 0, depth // 2, 3), sliced(g, x, depth // 2, depth, 3)
    turned = g.op("Concat", g.op("Neg", second), first, axis=3)
    return g.op("Add", g.op("Mul", x, np.cos(angles)), g.aside("Mul", turned, np.sin(angles)))


def _cached(g, x, length):
    _, heads, _, depth = g.shape(x)
    g.outputs.append(g.op("Concat", g.input(g.normal(ROWS, heads, length, depth), [2]), x, axis=2))
    return g.outputs[-1]


def _mix(g, query, key, value):
    if g.opset >= 23 and g.chance(0.4):
        return g.op("Attention", query, key, value, is_causal=g.pick(0, 1))
    einsum = g.opset >= 12 and g.chance(0.2)
    if einsum:
        scores = g.op("Einsum", query, key, equation="bhqd,bhkd->bhqk")
    else:
        scores = g.op("MatMul", query, g.op("Transpose", key, perm=[0, 1, 3, 2]))
    shares = g.op("Softmax", _mask(g, g.op("Div", scores, g.shape(key)[-1] ** 0.5)), axis=3)
    return g.op("Einsum", shares, value, equation="bhqk,bhkd->bhqd") if einsum else g.op("MatMul", shares, value)


def attention(g, x):
    width, heads, depth = g.shape(x, 3)[-1], g.pick(1, 2, 4), g.pick(4, 8)
    if g.chance(0.3):
        whole = dense(g, x, 3 * heads * depth)
        parts = g.results("Split", whole, outputs=3, axis=2, num_outputs=3 if g.opset >= 18 else None)
    else:
        parts = [dense(g, x, heads * depth) for _ in range(3)]
    query, key, value = (_heads(g, part, heads, depth) for part in parts)
    if g.chance(0.3):
        query, key = _rotated(g, query), _rotated(g, key)
    if not g.depth and (length := g.pick(0, 0, 1, 3)):
        key, value = _cached(g, key, length), _cached(g, value, length)
    mixed = g.op("Transpose", _mix(g, query, key, value), perm=[0, 2, 1, 3])
    result = dense(g, g.op("Reshape", mixed, [0, 0, -1]), width)
    return g.op("Add", result, x) if g.chance(0.6) else result


def masked_mean(g, x):
    kept = g.input(_kept(g, g.shape(x, 3)[1])[:, :, None], [1])
    ones = g.aside("Cast", kept, to=TensorProto.FLOAT)
    real = g.op("Where", kept, x, 0.0) if g.chance(0.5) else g.op("Mul", x, ones)
    return g.op("Div", *(g.along("ReduceSum", each, [1], keepdims=0) for each in (real, ones)))


STEPS = {attention: 6, tied_head: 4, embedding: 1, masked_mean: 1}
