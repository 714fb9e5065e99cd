"""Records where a model picks, counts or draws, so that fidelity can be measured with those choices held."""

from dataclasses import dataclass

from qc.ir.choices import find_choices
from qc.ir.graph import name_of
from qc.ir.module import Module
from qc.passes.context import Context
from qc.passes.manager import Pass


@dataclass(frozen=True)
class FindChoices(Pass):
    """Fill in `module.choices`, unless the script's own post-processing has left probes to judge by."""

    name = "find-choices"

    def run(self, module: Module, ctx: Context) -> None:
        module.choices = () if module.probes else tuple(map(name_of, find_choices(module.graph)))
