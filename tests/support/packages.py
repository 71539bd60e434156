"""Installs a task's package as a user would, but beside the environment and with no network."""

import os
import subprocess
import sys


def install_package(folder, target):
    """Returns the environment in which commands see it."""
    options = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--upgrade"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", target, folder], check=True)
    paths = filter(None, [str(target), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
