"""A taxi site's folder with generated trips, and models as its daemon would leave them."""

import os
from datetime import UTC, datetime

import numpy as np
import tomli_w
import torch

from fedveil.commands.options import SiteStudy
from fedveil.learning.rounds import first_model
from fedveil.models.file import save_model
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.ledger.ledger import Ledger
from fedveil_client.serving.studies import open_study
from fedveil_tasks.taxi.serving.forecasts import ForecastService
from fedveil_tasks.taxi.trips import write_trips
from support.jobs import small_city, small_job

HOSTILE = "=cmd|'</script><img src=x onerror=alert(1)>"
OFFICES = {"lat": 30.026, "lon": -39.971}


def moment(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


class TaxiSite:
    def __init__(self, folder, until="2024-01-12"):
        self.folder, self.config, self.models = folder, folder / "site.toml", 0
        AuditLog.create(folder / "state")
        (folder / "state/models").mkdir()
        (folder / "zones.csv").write_text(f"id,name,lat,lon\n1,Offices,30.026,-39.971\n2,{HOSTILE},30.04,-39.988\n")
        dataset = {"task": "taxi", "path": "trips.parquet", "zones": "zones.csv", "timezone": "UTC"}
        settings = {"server": "localhost:1", "datasets": {"taxi": dataset | {"epsilon_cap": 3.0, "delta": 1e-6}}}
        self.config.write_text(tomli_w.dumps(settings))
        self.export(until)

    def export(self, until):
        """As if the company had exported its trips at that time."""
        trips, draft = small_city()["generated-1"], self.folder / "draft.parquet"
        write_trips(draft, trips.select(trips.times < np.datetime64(until)))
        os.utime(draft, (moment(until).timestamp(),) * 2)
        draft.replace(self.folder / "trips.parquet")

    def receive(self, model_id, high_bias=0.0, steps=5, study=None, **task):
        """A large `high_bias` makes a bad model."""
        job = small_job(task={"lags": [1]} | task, personalisation={"steps": steps})
        job = job.model_copy(update={"study": study})
        network, draft = first_model(job.task.build().model, 0), self.folder / "draft.safetensors"
        with torch.no_grad():
            network[-1].bias[3] += high_bias
        save_model(draft, network, job, 1, [1.0] * 4)
        self.models += 1
        os.utime(draft, (self.models,) * 2)
        Ledger(self.folder / "state").record_model(model_id, "", "kept", "the site agreed to the job")
        draft.replace(self.folder / "state/models" / f"{model_id}.safetensors")

    def service(self, study=None):
        return ForecastService(open_study(SiteStudy(self.config, study), "taxi"))
