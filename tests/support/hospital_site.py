"""A hospital's folder with generated patients, and models as its daemon would leave them."""

import tomli_w

from fedveil.commands.options import SiteStudy
from fedveil.learning.rounds import first_model
from fedveil.models.file import save_model
from fedveil_client.ledger.audit_log import AuditLog
from fedveil_client.ledger.ledger import Ledger
from fedveil_tasks.nephropathy.commands.predict import site_predictions
from fedveil_tasks.nephropathy.simulated import write_cohort
from support.hospital import kidney_job
from support.models import command


class HospitalSite:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "site.toml"
        AuditLog.create(folder / "state")
        (folder / "state/models").mkdir()
        self.table = write_cohort(folder, 12, 0, ["simulated-referral"])["path"]

    def offer(self, *datasets):
        source = {"task": "nephropathy", "epsilon_cap": 5.0, "delta": 1e-6, "path": self.table}
        self.config.write_text(tomli_w.dumps({"datasets": dict.fromkeys(datasets, source)}))

    def receive(self, model, **keys):
        """As a daemon stores the model of a job that ran while it was away."""
        job = kidney_job(task={"features": ["age"]}).model_copy(update={"name": f"job-{model}", **keys})
        Ledger(self.folder / "state").record_model(model, "", "kept", "the site was away")
        save_model(
            self.folder / f"state/models/{model}.safetensors", first_model(job.task.build().model, 0), job, 1, []
        )

    def service(self, study=None, dataset=None):
        return site_predictions(SiteStudy(self.config, study, dataset))

    def model(self, *arguments):
        return command("site", "model", *arguments, "--config", self.config)
