"""What passes share besides the module."""

from dataclasses import dataclass, field
from pathlib import Path

from qc.ir.errors import InternalError
from qc.passes.referee import Referee
from qc.runtime.reporter import Reporter
from qc.runtime.samples import Samples


@dataclass(frozen=True)
class Decision:
    """A step that was measured on the held-back samples."""

    step: str
    snr_before: float
    snr_after: float
    kept: bool


@dataclass
class Context:
    reporter: Reporter = field(default_factory=Reporter)
    fit: Samples | None = None
    """The samples that ranges and weights are fitted to."""
    held: Samples | None = None
    """Samples that are held back from fitting."""
    referee: Referee | None = None
    """Judges on the held-back samples, or on the others if there are none."""
    batch_size: int = 1
    seed: int = 0
    dump_folder: Path | None = None
    decisions: list[Decision] = field(default_factory=list)
    timings: list[tuple[str, float]] = field(default_factory=list)

    @property
    def samples(self) -> Samples:
        if self.fit is None:
            raise InternalError("a pass that needs samples was run without them")
        return self.fit
