"""Rewrites a plain model in the ways that exporters do. It computes the same, but for the rounding of float16."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from generated.walk import all_nodes, bodies, reads, rename_reads, scopes

_DOMAIN = "local"


def disguise(g, plain):
    model = onnx.ModelProto.FromString(plain.SerializeToString())
    if g.half:
        whole = (
            [] if any(node.op_type == "Celu" for node in all_nodes(plain.graph)) else [_half_throughout, _half_inside]
        )
        g.pick(*whole, *whole[:1], _half_weights, _half_layers)(g, model.graph)
    if g.chance(0.3):
        _hide_weights(g, model.graph)
    if g.chance(0.5):
        _sink_constants(model.graph)
    if g.chance(0.3):
        _constant_nodes(g, model.graph)
    if g.chance(0.2):
        for _ in range(g.pick(1, 3)):
            _outline(g, model)
    elif g.chance(0.2):
        model.graph.input.extend(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in model.graph.initializer
        )
    if g.chance(0.3):
        _reuse_names(model.graph)
    return onnx.shape_inference.infer_shapes(model) if g.chance(0.3) else model


def _set_nodes(graph, nodes):
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def _narrow(tensor):
    if tensor.data_type == TensorProto.FLOAT:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))


def _cast(source, result, to):
    return helper.make_node("Cast", [source], [result], to=to)


def _half_throughout(g, graph):
    nodes = all_nodes(graph)
    scales = {name for node in nodes if node.op_type in ("Resize", "Upsample") for name in node.input[1:]}
    for tensor in graph.initializer:
        if tensor.name not in scales:
            _narrow(tensor)
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        _narrow(attribute.t)
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16
    for value in (value for scope in scopes(graph) for value in (*scope.input, *scope.output)):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16


def _half_inside(g, graph):
    """Inputs and outputs stay float32."""
    inputs, outputs = (
        [v for v in ends if v.type.tensor_type.elem_type == TensorProto.FLOAT] for ends in (graph.input, graph.output)
    )
    _half_throughout(g, graph)
    inner = {value.name: f"{value.name}.half" for value in (*inputs, *outputs)}
    given = {value.name for value in inputs}
    for node in graph.node:
        rename_reads(node, inner)
        node.output[:] = [inner.get(name, name) for name in node.output]
    first = [_cast(value.name, inner[value.name], TensorProto.FLOAT16) for value in inputs]
    last = [_cast(inner[value.name], value.name, TensorProto.FLOAT) for value in outputs if value.name not in given]
    for value in (*inputs, *outputs):
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    _set_nodes(graph, [*first, *graph.node, *last])


def _half_weights(g, graph):
    """They are stored in float16, and widened for use."""
    casts = []
    for tensor in graph.initializer:
        if tensor.name.startswith("w"):
            casts.append(_cast(f"{tensor.name}.half", tensor.name, TensorProto.FLOAT))
            tensor.name = casts[-1].input[0]
            _narrow(tensor)
    _set_nodes(graph, [*casts, *graph.node])


def _half_layers(g, graph):
    """Mixed precision: all is stored in float32, and narrowed for each product."""
    nodes = []
    for node in graph.node:
        before, after = [], []
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            before = [_cast(name, g.fresh(), TensorProto.FLOAT16) for name in node.input]
            after = [_cast(g.fresh(), node.output[0], TensorProto.FLOAT)]
            node.input[:], node.output[0] = [each.output[0] for each in before], after[0].input[0]
        nodes += [*before, node, *after]
    _set_nodes(graph, nodes)


def _hide_weights(g, graph):
    nodes = []
    for tensor in graph.initializer:
        if tensor.name.startswith("w") and g.chance(0.7):
            array, others, attributes = numpy_helper.to_array(tensor), [], {}
            alike = [v.name for v in graph.input if v.type.tensor_type.elem_type == tensor.data_type and g.opset >= 15]
            match op := g.pick("Transpose", "Cast", "Identity", *["CastLike"] * bool(alike)):
                case "Transpose":
                    array = array.T
                case "Cast":
                    array, attributes = array.astype(np.float64), {"to": tensor.data_type}
                case "CastLike":
                    array, others = array.astype(np.float32), alike[:1]
            nodes.append(helper.make_node(op, [f"{tensor.name}.stored", *others], [tensor.name], **attributes))
            tensor.CopyFrom(numpy_helper.from_array(array, nodes[-1].input[0]))
    _set_nodes(graph, [*nodes, *graph.node])


def _sink_constants(graph):
    """Each body holds the constants that only bodies read, and so two may hold one of the same name."""
    direct = {name for node in graph.node for name in node.input}
    for tensor in [tensor for tensor in graph.initializer if tensor.name not in direct]:
        for body in (body for node in graph.node for body in bodies(node) if tensor.name in reads(body.node)):
            body.initializer.append(tensor)
        graph.initializer.remove(tensor)


def _constant_nodes(g, graph):
    for scope in reversed(list(scopes(graph))):
        # Before opset 9, a Constant holds only real numbers.
        moved = [t for t in scope.initializer if g.chance(0.8) and (g.opset >= 9 or t.data_type == TensorProto.FLOAT)]
        _set_nodes(scope, [*(helper.make_node("Constant", [], [t.name], value=t) for t in moved), *scope.node])
        for tensor in moved:
            scope.initializer.remove(tensor)


def _outline(g, model):
    """Move a stretch of nodes into a function, which takes the first one's attributes from its caller."""
    graph = g.pick(*scopes(model.graph))
    nodes = list(graph.node)
    start = g.random.randrange(len(nodes) or 1)
    stop = start + g.pick(1, 3, 8)
    needed = {*reads(nodes[stop:]), *(value.name for value in graph.output)}
    inputs, outputs = reads(nodes[start:stop]), [n for node in nodes[start:stop] for n in node.output if n in needed]
    if not outputs:
        return
    call = helper.make_node(g.fresh("Block"), inputs, outputs, domain=_DOMAIN)
    for attribute in nodes[start].attribute:
        if not attribute.HasField("g"):
            call.attribute.append(attribute)
            attribute.CopyFrom(helper.make_attribute_ref(attribute.name, attribute.type, ref_attr_name=attribute.name))
    if not model.functions:
        model.opset_import.add(domain=_DOMAIN, version=1)
    names = [attribute.name for attribute in call.attribute]
    model.functions.append(
        helper.make_function(_DOMAIN, call.op_type, inputs, outputs, nodes[start:stop], model.opset_import, names)
    )
    _set_nodes(graph, [*nodes[:start], call, *nodes[stop:]])


def _reuse_names(graph):
    """Bodies cannot see into each other, so all may number their tensors alike."""
    for body in (body for node in graph.node for body in bodies(node)):
        names = {name: f"inner{n}" for n, name in enumerate(name for node in body.node for name in node.output)}
        for node in body.node:
            rename_reads(node, names)
            node.output[:] = map(names.get, node.output)
        for value in body.output:
            value.name = names[value.name]
