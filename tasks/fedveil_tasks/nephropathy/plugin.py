"""The class that the nephropathy task's entry point names."""

from fedveil_tasks.nephropathy.source import NephropathySource
from fedveil_tasks.nephropathy.spec import NephropathySpec


class Nephropathy(NephropathySpec):
    source = NephropathySource
