"""From a path to the class of its model's task."""

from fedveil.models.folder import open_model
from fedveil.models.predictor import PathLike, as_library_call, path_of
from fedveil_tasks.nephropathy.predictor import NephropathyModel
from fedveil_tasks.taxi.predictor import TaxiModel

_CLASSES: dict[str, type[TaxiModel | NephropathyModel]] = {"taxi": TaxiModel, "nephropathy": NephropathyModel}


def load(path: PathLike) -> TaxiModel | NephropathyModel:
    with as_library_call():
        file = open_model(path_of(path, "path"))
        file.check_weights()
        return _CLASSES[file.job.task.kind](file)
