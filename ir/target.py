"""What a runtime can do with integers, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    activation_types: tuple[str, ...]
    pair_limit: int
    """Bound on |w[2j] + w[2j+1]|: x86 kernels without VNNI add two products in a saturating int16."""
    integer_ops: frozenset[str]
    """Ops that compute on 8-bit tensors and are worth it. Ops that only move elements always are."""
    slow_fusions: frozenset[str]
    """Ops that the runtime would turn into something slower or less exact if it found them between DQ and Q."""


CPU = Target(
    name="cpu",
    activation_types=("uint8",),
    pair_limit=128,
    integer_ops=frozenset({"Add", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid"}),
    slow_fusions=frozenset({"AveragePool", "Conv", "ConvTranspose", "Gemm", "MatMul", "Resize", "Softmax", "Where"}),
)

TARGETS = {CPU.name: CPU}
