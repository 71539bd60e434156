"""A mark beside the site's key that names its ledger, and says how far that had come.

It lies outside the state folder, so it shows when that folder is replaced by a new ledger or by an older copy.
"""

from pathlib import Path
from typing import Literal

from fedveil.config import Section
from fedveil.storage import write_atomically
from fedveil_client.ledger.audit_log import LedgerError
from fedveil_client.ledger.history import History

PAIRING_FILE = "ledger.json"


class _Mark(Section):
    version: Literal[1, 2] = 2
    chain: str
    counter: int = 0


def read_paired(credentials: Path, state: Path) -> History:
    """Reads the ledger and checks it against the mark. It is safe beside a running daemon."""
    # The mark first: it is written last, so the ledger can only be ahead of it.
    mark, history = _read_mark(credentials), History.read(state)
    _check(mark, history, credentials)
    return history


def pair(credentials: Path, history: History) -> None:
    """Checks the ledger against the mark, and moves the mark up to it.

    Call it after the ledger is written and before a vector leaves. A crash then leaves the mark behind, never ahead.
    """
    found, mark = _read_mark(credentials), _Mark(chain=history.chain, counter=history.counter)
    _check(found, history, credentials)
    if found != mark:
        write_atomically(credentials / PAIRING_FILE, mark.model_dump_json().encode())


def unpair(credentials: Path) -> None:
    """Only once all that the other ledger may have held is written off."""
    (credentials / PAIRING_FILE).unlink(missing_ok=True)


def _read_mark(credentials: Path) -> _Mark | None:
    try:
        return _Mark.model_validate_json((path := credentials / PAIRING_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise LedgerError(f"{path} is damaged, or is from a later Fedveil.") from None


def _check(mark: _Mark | None, history: History, credentials: Path) -> None:
    path = credentials / PAIRING_FILE
    if mark and mark.chain != history.chain:
        raise LedgerError(f"{path} names another ledger, with which these credentials have run. Restore that one.")
    if mark and mark.counter > history.counter:
        raise LedgerError(
            f"The ledger is an older copy: {path} shows that the site has sent more than the ledger holds. "
            "Put the newest state folder back, or run `fedveil site recover`."
        )
