"""Scores a plan on the real runtime, against the float model."""

from collections.abc import Iterator
from pathlib import Path

from qc.ir.graph import Array
from qc.ir.module import Module
from qc.runtime.lowering import lower
from qc.runtime.metrics import Comparison, Fidelity
from qc.runtime.program import Program
from qc.runtime.samples import Samples
from qc.runtime.samples.arrays import Spool, Stack
from qc.runtime.session import Session


class Referee:
    """Keeps the float model's outputs for some samples, on disk."""

    def __init__(self, reference: Program | Path, samples: Samples) -> None:
        self.samples, spool, session = samples, Spool(), Session(reference)
        self._expected: list[list[Stack | None]] = [
            [spool.add(output) if _is_numeric(output) else None for output in session.run(feed)] for feed in samples
        ]

    def expected(self) -> Iterator[list[Array | None]]:
        return ([stack and stack.whole() for stack in outputs] for outputs in self._expected)

    def load(self, module: Module) -> Session:
        """The module as planned, with the judged tensors for outputs."""
        return Session(lower(module, list(module.judged().values())))

    def score(self, module: Module, session: Session | None = None) -> Fidelity:
        session, comparison = session or self.load(module), Comparison(module.judged())
        for sample, feed, want in zip(self.samples.items, self.samples, self.expected(), strict=True):
            comparison.add(want, session.run(feed), sample.rows)
        return comparison.result()


def _is_numeric(output: object) -> bool:
    return getattr(getattr(output, "dtype", None), "kind", "O") in "biuf"
