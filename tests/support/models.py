"""Untrained models, as files and folders, and the command run in this process."""

from unittest.mock import patch

from typer.testing import CliRunner

from fedveil.learning.rounds import first_model
from fedveil.models.file import save_model
from fedveil.models.folder import write_model_folder
from fedveil_cli.main import app

NO_NOISE = {"noise": False, "epsilon": None, "delta": None}


def model_file(path, job, released=None, seed=0):
    save_model(path, first_model(job.task.build().model, seed), job, 2, [1.0], released)
    return path


def model_folder(folder, job, released=None, **facts):
    write_model_folder(model_file(folder.with_suffix(".safetensors"), job, released), folder, "0a0a0a0a", **facts)
    return folder


def command(*arguments):
    # The log's handler would outlive the runner's streams, and fail in later tests.
    with patch("fedveil.commands.service.log_progress"):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout
