"""The models that a site has received: which one serves each study, why, and how each has fared."""

import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedveil.errors import FedveilError
from fedveil.storage import create_database, open_database, turn_at, version_of
from fedveil_client.ledger.history import History
from fedveil_client.settings import MODELS_FOLDER

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
UNKNOWN = ""
"""Stands for the data set of a model that came while the site was away, where it may be any of several."""
NEVER_APPROVED = "no approval of its job is on record, so it waits for `fedveil site model use`"

_SCHEMA = """
CREATE TABLE verdicts (model TEXT PRIMARY KEY, at TEXT NOT NULL, text TEXT NOT NULL, loss REAL, rival_loss REAL);
CREATE TABLE choices (task TEXT NOT NULL, model TEXT NOT NULL, at TEXT NOT NULL, by_operator INTEGER NOT NULL);
CREATE TABLE forecasts (model TEXT NOT NULL, time TEXT NOT NULL, content BLOB NOT NULL, PRIMARY KEY (model, time));
CREATE TABLE scores (model TEXT PRIMARY KEY, forecasts INTEGER NOT NULL, sums TEXT NOT NULL, metrics TEXT NOT NULL);
"""
# Format 2 added it. A choice counts for the study under which its model is filed.
_STUDIES = (
    "CREATE TABLE studies (model TEXT PRIMARY KEY, task TEXT NOT NULL, dataset TEXT NOT NULL, name TEXT NOT NULL);"
)


class NoModel(FedveilError):
    """It names no record, so anyone who may ask a service may see it."""


@dataclass(frozen=True)
class Study:
    """A line of models that answer one question about one data set. Only these can take each other's place."""

    task: str
    dataset: str
    name: str
    """The `study` of its jobs, or else the data set's name."""

    def __str__(self) -> str:
        if self.dataset == UNKNOWN:
            return f"{self.name or self.task} (data set not known)"
        return self.name if self.name == self.dataset else f"{self.name} (data set {self.dataset})"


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
    """The site's folder of models, and the database in it. None of it leaves the site."""

    def __init__(self, state: Path) -> None:
        if not state.is_dir():
            raise FedveilError(f"state: there is no folder {state}.")
        self._state = state
        self._warned_of: set[str] = set()
        self._models = state / MODELS_FOLDER
        self._path = self._models / "shelf.sqlite"
        self._models.mkdir(exist_ok=True)
        if not self._path.exists():
            with self.one_at_a_time():
                if not self._path.exists():
                    create_database(self._path, _SCHEMA + _STUDIES, FORMAT_VERSION)
        self._database = open_database(self._path, FORMAT_VERSION)
        if version_of(self._database) < FORMAT_VERSION:
            with self.one_at_a_time(), self._transaction() as database:
                if version_of(database) < FORMAT_VERSION:
                    database.executescript(f"BEGIN; {_STUDIES} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")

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
            if not history.may_serve(model) and model not in self._warned_of:
                self._warned_of.add(model)
                log.warning("Model %s: %s", model, NEVER_APPROVED)
        return list(filter(history.may_serve, new))

    def shared_path(self, model: str) -> Path:
        return self._models / f"{model}.safetensors"

    def personalised_path(self, model: str) -> Path:
        (self._models / "personalised").mkdir(mode=0o700, exist_ok=True)
        return self._models / "personalised" / f"{model}.safetensors"

    def studies(self) -> dict[str, Study]:
        """The study of each model that has been filed."""
        return {model: Study(*rest) for model, *rest in self._run("SELECT model, task, dataset, name FROM studies")}

    def models_of(self, study: Study) -> list[str]:
        """Oldest first."""
        filed = self.studies()
        return [model for model in self.received() if filed.get(model) == study]

    def file(self, model: str, study: Study) -> None:
        """Notes the model's study, unless it has one."""
        self._run("INSERT OR IGNORE INTO studies VALUES (?, ?, ?, ?)", model, *astuple(study))

    def chosen(self) -> dict[str, str]:
        """The task of each model that has ever served."""
        return dict(map(tuple, self._run("SELECT model, task FROM choices")))

    def all_serving(self) -> dict[Study, str]:
        choices = "SELECT model, studies.task, dataset, name FROM choices JOIN studies USING (model)"
        return {Study(*rest): model for model, *rest in self._run(f"{choices} ORDER BY choices.rowid")}

    def serving(self, study: Study) -> str | None:
        return self.all_serving().get(study)

    def verdicts(self) -> dict[str, Verdict]:
        return {
            model: Verdict(*rest) for model, *rest in self._run("SELECT model, text, loss, rival_loss FROM verdicts")
        }

    def judge(self, study: Study, model: str, verdict: Verdict, *, serves: bool) -> None:
        with self._transaction() as database:
            values = model, _now(), verdict.text, verdict.loss, verdict.rival_loss
            database.execute("INSERT INTO verdicts VALUES (?, ?, ?, ?, ?)", values)
            if serves:
                database.execute("INSERT INTO choices VALUES (?, ?, ?, 0)", (study.task, model, _now()))

    def use(self, study: Study, model: str) -> None:
        """Records the operator's choice. It passes over the study's waiting models, which could overturn it."""
        with self.one_at_a_time():
            waiting = {model, *self.models_of(study)}
            with self._transaction() as database:
                database.execute("INSERT OR REPLACE INTO studies VALUES (?, ?, ?, ?)", (model, *astuple(study)))
                for each in waiting:
                    verdict = each, _now(), "chosen by the operator" if each == model else "passed over by the operator"
                    database.execute("INSERT OR IGNORE INTO verdicts VALUES (?, ?, ?, NULL, NULL)", verdict)
                database.execute("INSERT INTO choices VALUES (?, ?, ?, 1)", (study.task, model, _now()))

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

    def one_at_a_time(self) -> AbstractContextManager[None]:
        """The service and the commands may run together. This waits for the others."""
        return turn_at(self._models)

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
