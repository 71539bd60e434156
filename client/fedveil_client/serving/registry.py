"""The models that a site has received: which one serves, why, and how each has fared. It stays at the site."""

import fcntl
import json
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedveil.errors import FedveilError
from fedveil.storage import create_database, open_database
from fedveil_client.ledger.history import History
from fedveil_client.settings import MODELS_FOLDER

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
NEVER_APPROVED = "no approval of its job is on record, so it waits for `fedveil site model use`"

_SCHEMA = """
CREATE TABLE verdicts (model TEXT PRIMARY KEY, at TEXT NOT NULL, text TEXT NOT NULL, loss REAL, rival_loss REAL);
CREATE TABLE choices (task TEXT NOT NULL, model TEXT NOT NULL, at TEXT NOT NULL, by_operator INTEGER NOT NULL);
CREATE TABLE forecasts (model TEXT NOT NULL, time TEXT NOT NULL, content BLOB NOT NULL, PRIMARY KEY (model, time));
CREATE TABLE scores (model TEXT PRIMARY KEY, forecasts INTEGER NOT NULL, sums TEXT NOT NULL, metrics TEXT NOT NULL);
"""


class NoModel(FedveilError):
    """It names no record, so anyone who may ask a service may see it."""


@dataclass(frozen=True)
class Verdict:
    text: str
    loss: float | None = None
    """On the site's latest records, beside that of the model that was serving."""
    rival_loss: float | None = None


@dataclass(frozen=True)
class Score:
    """Of the forecasts that were made with a model, against what then happened."""

    forecasts: int
    sums: Any
    metrics: Mapping[str, float]


class ModelRegistry:
    def __init__(self, state: Path) -> None:
        if not state.is_dir():
            raise FedveilError(f"state: there is no folder {state}.")
        self._state = state
        self._models = state / MODELS_FOLDER
        self._path = self._models / "shelf.sqlite"
        self._models.mkdir(exist_ok=True)
        if not self._path.exists():
            with self.one_at_a_time():
                if not self._path.exists():
                    create_database(self._path, _SCHEMA, FORMAT_VERSION)
        self._database = open_database(self._path, FORMAT_VERSION)

    def received(self) -> dict[str, datetime]:
        """By the id of the job that trained each, oldest first."""
        times = sorted((path.stat().st_mtime, path.stem) for path in self._models.glob("[!.]*.safetensors"))
        return {model: datetime.fromtimestamp(seconds, UTC) for seconds, model in times}

    def candidates(self) -> list[str]:
        """The models that await a verdict and may start to serve by themselves, oldest first.

        Those are the ones whose jobs the audit log shows that the site agreed to. Any other needs the operator.
        """
        judged = self.verdicts()
        if not (new := [model for model in self.received() if model not in judged]):
            return []
        try:
            history = History.read(self._state)
        except FedveilError as error:
            log.warning("No new model can start to serve by itself. %s", error)
            return []
        for model in new:
            if not history.may_serve(model):
                log.warning("Model %s: %s", model, NEVER_APPROVED)
        return list(filter(history.may_serve, new))

    def shared_path(self, model: str) -> Path:
        return self._models / f"{model}.safetensors"

    def personalised_path(self, model: str) -> Path:
        (self._models / "personalised").mkdir(mode=0o700, exist_ok=True)
        return self._models / "personalised" / f"{model}.safetensors"

    def serving(self, task: str) -> str | None:
        rows = self._run("SELECT model FROM choices WHERE task = ? ORDER BY rowid DESC LIMIT 1", task)
        return rows[0][0] if rows else None

    def verdicts(self) -> dict[str, Verdict]:
        return {
            model: Verdict(*rest) for model, *rest in self._run("SELECT model, text, loss, rival_loss FROM verdicts")
        }

    def judge(self, task: str, model: str, verdict: Verdict, *, serves: bool) -> None:
        with self._transaction() as database:
            values = model, _now(), verdict.text, verdict.loss, verdict.rival_loss
            database.execute("INSERT INTO verdicts VALUES (?, ?, ?, ?, ?)", values)
            if serves:
                database.execute("INSERT INTO choices VALUES (?, ?, ?, 0)", (task, model, _now()))

    def use(self, task: str, model: str, waiting: Iterable[str]) -> None:
        """The operator's choice. It passes over the `waiting` models, which could otherwise overturn it."""
        with self.one_at_a_time(), self._transaction() as database:
            for each in waiting:
                text = "chosen by the operator" if each == model else "passed over by the operator"
                database.execute("INSERT OR IGNORE INTO verdicts VALUES (?, ?, ?, NULL, NULL)", (each, _now(), text))
            database.execute("INSERT INTO choices VALUES (?, ?, ?, 1)", (task, model, _now()))

    def keep_forecast(self, model: str, time: str, content: bytes, most: int) -> None:
        """It replaces an earlier one for that time. Past `most`, the oldest are forgotten unscored."""
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO forecasts VALUES (?, ?, ?)", (model, time, content))
            oldest = "SELECT rowid FROM forecasts ORDER BY rowid DESC LIMIT -1 OFFSET ?"
            database.execute(f"DELETE FROM forecasts WHERE rowid IN ({oldest})", (most,))

    def forecasts_before(self, time: str) -> list[tuple[str, str]]:
        return [(model, at) for model, at in self._run("SELECT model, time FROM forecasts WHERE time < ?", time)]

    def forecast(self, model: str, time: str) -> bytes:
        return bytes(self._run("SELECT content FROM forecasts WHERE model = ? AND time = ?", model, time)[0][0])

    def settle_forecast(self, model: str, time: str, score: Score | None) -> None:
        """Forgets the forecast, and stores the model's new score in the same commit."""
        with self._transaction() as database:
            database.execute("DELETE FROM forecasts WHERE model = ? AND time = ?", (model, time))
            if score:
                values = model, score.forecasts, json.dumps(score.sums), json.dumps(score.metrics)
                database.execute("INSERT OR REPLACE INTO scores VALUES (?, ?, ?, ?)", values)

    def scores(self) -> dict[str, Score]:
        rows = self._run("SELECT model, forecasts, sums, metrics FROM scores")
        return {model: Score(count, json.loads(sums), json.loads(metrics)) for model, count, sums, metrics in rows}

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """The service and the commands may run together. This waits for the others."""
        lock = os.open(self._models, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def _run(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        with self._transaction() as database:
            return database.execute(sql, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database:
                yield self._database
        except sqlite3.Error as error:
            raise FedveilError(f"Cannot use {self._path}: {error}.") from None


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
