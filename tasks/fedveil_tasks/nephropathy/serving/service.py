"""Runs the prediction service."""

from typing import NoReturn

from fedveil.errors import FedveilError
from fedveil_client.serving.registry import NoModel
from fedveil_client.serving.server import serve
from fedveil_tasks.nephropathy.serving.predictions import PredictionService
from fedveil_tasks.nephropathy.serving.routes import create_app

_BUSY = "The service is reading the site's records. Try again shortly."


def serve_predictions(predictions: PredictionService, listen: str, token: str | None) -> NoReturn:
    trouble = _BUSY

    def look() -> None:
        nonlocal trouble
        try:
            predictions.refresh()
            trouble = _BUSY
        except (FedveilError, OSError) as error:
            trouble = str(error) if isinstance(error, NoModel) else "The site cannot predict. Its log says why."
            raise

    serve(create_app(lambda: predictions.consultation or trouble, token), listen, "search page", look)
