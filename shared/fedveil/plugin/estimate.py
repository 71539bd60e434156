"""A released figure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """A figure from noised sums, with a 95% interval. Each task says what the interval covers besides the noise."""

    value: float
    low: float
    high: float
