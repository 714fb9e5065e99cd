"""Sample data, read one sample at a time and adapted to the model."""

from qc.runtime.samples.samples import Samples
from qc.runtime.samples.sources import SampleSource, open_samples

__all__ = ["SampleSource", "Samples", "open_samples"]
