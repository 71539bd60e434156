"""All that the accounting assumes of the taxi task. tests/taxi/test_sensitivity.py measures each claim."""

import math
from datetime import timedelta

from fedveil.privacy.sensitivity import Days, Partitions, Sensitivities, Statistic
from fedveil_tasks.taxi.spec import MAX_TRIP_MINUTES, MINUTES_PER_DAY, TaxiSpec

CELL_TOTALS, CELL_HOURS, LEVEL_COUNTS = "cell_totals", "cell_hours", "level_counts"
# The most that one row adds to a check's loss. Releases are rounded to whole numbers, so it is not 1.
CHECK_UNITS = 100.0

_UNIT_MEANING = (
    "The guarantee covers whether a trip {0} at a given time and place. For a trip that is known to exist, where "
    "and when it {0} is protected at about twice the epsilon. A passenger or driver with several trips is "
    "protected less: ten trips have roughly ten times the epsilon or more, and a much larger delta."
)


def sensitivities_of(spec: TaxiSpec) -> Sensitivities:
    events = 2 if spec.counts_dropoffs else 1
    # An event changes its own slot's label, and one feature of a later row for each lag. Every other feature
    # must be public, or come from the noised profile.
    rows = events * (1 + len(spec.lags))
    # An event adds 1 to one cell's total, and 1 to one of that cell's hours. It can move one row between two
    # levels. Both of a trip's events may do the same.
    totals = Statistic(CELL_TOTALS, events, share=0.04, meaning=f"{spec.counted} in each cell")
    hours = Statistic(CELL_HOURS, events, share=0.20, meaning=f"{spec.counted} in each busier cell, by hour")
    levels = Statistic(
        LEVEL_COUNTS, events * math.sqrt(2), share=0.01, meaning="How often each level of demand occurred"
    )
    return Sensitivities(
        unit="trip",
        unit_meaning=_UNIT_MEANING.format("began and ended" if spec.counts_dropoffs else "began"),
        rows_changed=rows,
        statistics=(totals, hours, levels) if spec.inputs == "demand" else (totals, levels),
        # A changed row moves one count of hits or misses to another, and the count of correct rows and the summed
        # loss by at most 1 each. That is a norm of sqrt(2 + 1 + 1). Several rows may all move the same way.
        evaluation=Statistic("evaluation", 2.0 * rows, share=0.03, meaning="The final model's hits, misses and loss"),
        validation=Statistic(
            "validation", CHECK_UNITS * rows, share=0.15, meaning="A round's loss, for early stopping"
        ),
    )


def partitions_of(spec: TaxiSpec) -> Partitions:
    """A trip is dated by its pickup, and none is read that began before the job's start."""
    # Lags look back, and a drop-off belongs to a trip that began earlier still.
    minutes_back = max(spec.lags, default=0) * spec.slot_minutes + MAX_TRIP_MINUTES * spec.counts_dropoffs

    def days_read(slots: range) -> tuple[Days]:
        first = max(slots.start * spec.slot_minutes - minutes_back, 0) // MINUTES_PER_DAY
        end = math.ceil(slots.stop / spec.slots_per_day)
        return (Days(spec.start + timedelta(first), spec.start + timedelta(end)),)

    return Partitions(*map(days_read, (spec.training_slots, spec.validation_slots, spec.evaluation_slots)))
