"""Where the server keeps weights: checkpoints while a job runs, and a model's folder once it has ended."""

import shutil
from collections.abc import Collection
from pathlib import Path

from fedveil.models.folder import MODEL_FILE
from fedveil.storage import write_atomically


class JobFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def checkpoint(self, job_id: str, round_number: int) -> Path:
        return self.folder / "checkpoints" / job_id / f"round-{round_number}.safetensors"

    def model(self, job_id: str) -> Path:
        return self.folder / "models" / job_id / MODEL_FILE

    def first_model(self, sha256: str) -> Path:
        return self.folder / "first-models" / f"{sha256}.safetensors"

    def keep_first_model(self, sha256: str, content: bytes) -> None:
        self.first_model(sha256).parent.mkdir(exist_ok=True)
        write_atomically(self.first_model(sha256), content)

    def prune(self, unfinished_jobs: Collection[str], their_first_models: Collection[str]) -> None:
        """Also removes what a crash left half written. No job may be running."""
        for folder in self.folder.glob("checkpoints/*"):
            if folder.name not in unfinished_jobs:
                shutil.rmtree(folder, ignore_errors=True)
        unwanted = [path for path in self.folder.glob("first-models/*") if path.stem not in their_first_models]
        half_written = [path for job in unfinished_jobs for path in self.folder.glob(f"*/{job}/.*")]
        for path in unwanted + half_written:
            path.unlink(missing_ok=True)
