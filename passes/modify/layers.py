"""Registers the layers that a script adds."""

from itertools import count

from qc.ir.errors import InputError, Span
from qc.ir.module import Layer, Module


def add_layer(module: Module, kind: str, name: str = "", span: Span | None = None) -> str:
    """Without a name, the layer takes the next free one of its kind."""
    if name in module.layers:
        raise InputError(f"there is a layer named '{name}' already", span, "choose another name")
    name = name or next(f"{kind}{n}" for n in count(1) if f"{kind}{n}" not in module.layers)
    module.layers[name] = Layer(name, kind, scripted=True)
    return name
