"""`fedveil.load_model`: from a path to the class that the model's task names. Quick to import."""

import os
import pkgutil
from typing import TYPE_CHECKING

from fedveil.errors import FedveilError

if TYPE_CHECKING:
    from fedveil.models.file import ModelFile
    from fedveil.models.predictor import Model


def load_model(path: str | os.PathLike[str]) -> "Model":
    """Loads a model's folder, or its file. Raises FedveilError if that is missing, damaged or of a later format."""
    from fedveil.models.folder import open_model
    from fedveil.models.predictor import as_library_call, path_of

    with as_library_call():
        return model_of(open_model(path_of(path, "path")))


def model_of(file: "ModelFile") -> "Model":
    """The model in its task's own class."""
    file.check_weights()
    spec = file.job.task
    try:
        predictor: type[Model] = pkgutil.resolve_name(spec.predictor)
    except Exception as error:
        raise FedveilError(f"Cannot import {spec.predictor}, the task {spec.kind}'s predictor: {error!r}.") from error
    return predictor(file)
