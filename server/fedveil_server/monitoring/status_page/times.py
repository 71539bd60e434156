"""Times as the status page words them."""

from dataclasses import dataclass
from datetime import datetime, timedelta

# The alert rules give the same notice.
_NOTICE = timedelta(days=30)


@dataclass(frozen=True)
class Expiry:
    text: str
    tone: str


def moment(written: str) -> str:
    return written[:16].replace("T", " ")


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def expiry(written: str, now: datetime) -> Expiry:
    if not written:
        return Expiry("not known", "quiet")
    left = datetime.fromisoformat(written) - now
    if left <= timedelta(0):
        return Expiry(f"expired on {written[:10]}", "bad")
    if left < _NOTICE:
        return Expiry(f"{written[:10]}, in {duration(left.total_seconds())}", "warning")
    return Expiry(written[:10], "plain")
