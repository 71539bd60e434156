"""Tasks that a test defines itself, and small generated tables for them."""

from datetime import date
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedveil import config
from fedveil.job import Job
from fedveil.plugin import Query, TableTask, discovery
from fedveil.plugin.task import Workspace

CPU = torch.device("cpu")


class Plain(TableTask):
    """Whether x is positive."""

    unit_column = "person"
    date_column = "day"
    columns = {"day": date, "x": float, "y": float}

    def features(self, rows):
        return [rows["x"].mean()]

    def label(self, rows):
        return [rows["y"].max()]

    def model(self):
        return nn.Linear(1, 1)

    def loss(self, outputs, labels):
        return nn.functional.binary_cross_entropy_with_logits(outputs, labels)

    def queries(self):
        return {"x": Query(lambda rows: rows["x"].mean(), bound=4)}


def install(monkeypatch, task, name="own"):
    entry = SimpleNamespace(name=name, value=task.__name__, dist=None, load=lambda: task)
    installed = discovery.installed() | {name: [entry]}
    monkeypatch.setattr(discovery, "installed", lambda: installed)


def tables_of_job(*, trains=True, epsilon=3.0, **task):
    privacy = {"epsilon": epsilon, "delta": 1e-6} if epsilon else {"noise": False}
    training = {"rounds": 4, "steps_per_round": 10, "sample_rate": 0.2, "clip": 1.0, "learning_rate": 0.1}
    return {"name": "own", "privacy": privacy, "task": {"kind": "own", **task}} | (
        {"training": training} if trains else {}
    )


def job_of(**keys):
    return Job.from_table(tables_of_job(**keys), "The job", None)


def people(count=400, seed=0):
    """Two rows each. Half were first seen in 2020, and half in 2021."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=count).round(3)
    once = pd.DataFrame(
        {
            "person": [f"p{number}" for number in range(count)],
            "day": [f"{2020 + number % 2}-03-01" for number in range(count)],
            "x": x,
            "y": (x + generator.normal(0, 0.3, count) > 0).astype(int),
        }
    )
    return pd.concat([once, once.assign(day="2022-01-15")], ignore_index=True)


def read_at_site(job, frame, folder, job_id="first", **keys):
    """What a daemon reads. Its state stays in the folder."""
    frame.to_csv(folder / "table.csv", index=False)
    table = {"task": "own", "path": "table.csv", "epsilon_cap": 10.0, "delta": 1e-6, **keys}
    source = config.check(job.task.source, table, "The data set", folder)
    return job.task.build().read(source, Workspace(folder / "state", CPU, key_file=folder / "key", job_id=job_id))
