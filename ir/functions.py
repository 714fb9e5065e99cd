"""Puts the bodies of a model's local functions in place of their calls."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qc.ir.errors import InputError

MAX_INLINED_NODES = 2_000_000


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    if _inlined_size(model, model.graph, {}) > MAX_INLINED_NODES:
        raise InputError(f"its local functions expand to more than {MAX_INLINED_NODES:,} nodes, or call themselves")
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise InputError(f"its local functions cannot be inlined: {error}", fix="export it without functions") from None


def _inlined_size(model: ir.Model, graph: ir.Graph, sizes: dict[ir.OperatorIdentifier, int]) -> int:
    total = 0
    for node in graph.all_nodes():
        key = node.op_identifier()
        if key in model.functions and key not in sizes:
            sizes[key] = MAX_INLINED_NODES + 1
            sizes[key] = _inlined_size(model, model.functions[key].graph, sizes)
        total += sizes.get(key, 1)
    return total
