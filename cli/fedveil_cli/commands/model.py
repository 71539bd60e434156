"""`fedveil site model`: the models that a site has received, and which of them serves."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedveil.commands.options import DEFAULT_SITE_CONFIG, AsJson, SiteConfig, command_group
from fedveil.commands.output import print_table, say, to_json
from fedveil.errors import FedveilError
from fedveil_cli.options import site_settings

if TYPE_CHECKING:
    from fedveil_client.serving.registry import ModelRegistry

app = command_group("The models that the site has received, and which of them serves.")

ModelId = Annotated[str, Argument(help="Its id, as `fedveil site model list` shows it.", metavar="ID")]

_LEGEND = """\
TRIAL is the log loss on the site's latest records when the model came, with that of the one then serving in brackets.
SCORED counts the forecasts made with it whose outcome is now known. The figures after it are theirs.
All of this is exact, and outside epsilon."""


@app.command("list")
def list_models(config: SiteConfig = DEFAULT_SITE_CONFIG, as_json: AsJson = False) -> None:
    """List the models, oldest first, with why each serves or not, and how its forecasts fared."""
    from fedveil.models.file import read_model
    from fedveil_client.serving.registry import NEVER_APPROVED, ModelRegistry, Verdict

    registry = ModelRegistry(site_settings(config).state)
    candidates, verdicts, scores = registry.candidates(), registry.verdicts(), registry.scores()
    models: list[dict[str, Any]] = []
    for model, received in registry.received().items():
        unjudged = "new: nothing has asked for a model since" if model in candidates else NEVER_APPROVED
        verdict, score = verdicts.get(model, Verdict(unjudged)), scores.get(model)
        try:
            job = read_model(registry.shared_path(model)).job
            name, is_serving = job.name, registry.serving(job.task.kind) == model
        except FedveilError:
            name, is_serving, verdict = "", False, Verdict("its file is damaged")
        models.append(
            {
                "id": model,
                "name": name,
                "received": received.isoformat(timespec="seconds"),
                "serving": is_serving,
                "verdict": verdict.text,
                "trial_loss": verdict.loss,
                "rival_loss": verdict.rival_loss,
                "forecasts_scored": score.forecasts if score else 0,
                "metrics": score.metrics if score else {},
            }
        )
    if as_json:
        say(to_json({"models": models}))
    elif models:
        _print_models(models)
    else:
        say("No model yet. The site gets one when a job that it takes part in ends.")


@app.command()
def use(model: ModelId, config: SiteConfig = DEFAULT_SITE_CONFIG) -> None:
    """Serve this model, as to roll back. A running service takes it up within seconds."""
    from fedveil.models.file import read_shared_model

    registry = _shelf_with(model, config)
    task, alike = read_shared_model(registry.shared_path(model)).job.task.kind, []
    for other in registry.received():
        with suppress(FedveilError):
            alike += [other] if read_shared_model(registry.shared_path(other)).job.task.kind == task else []
    registry.use(task, model, alike)
    say(f"Model {model} now serves.")


@app.command()
def export(
    model: ModelId,
    out: Annotated[Path, Option(help="A new or empty folder.", metavar="DIR")],
    config: SiteConfig = DEFAULT_SITE_CONFIG,
) -> None:
    """Write a shared model as a folder that stands alone, with its card. The site's personalised one stays here."""
    from fedveil.models.folder import CARD_MARKDOWN, write_model_folder

    registry = _shelf_with(model, config)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedveilError(f"--out: {out} is not an empty folder, and is left as it is.")
    write_model_folder(registry.shared_path(model), out, model)
    say(f"Wrote {out}. Read {out / CARD_MARKDOWN} before you pass it on.")


def _shelf_with(model: str, config: Path) -> "ModelRegistry":
    from fedveil_client.serving.registry import ModelRegistry

    registry = ModelRegistry(site_settings(config).state)
    if model not in registry.received():
        raise FedveilError(f"There is no model {model!r}. `fedveil site model list` shows them all.")
    return registry


def _print_models(models: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for model in models for name in model["metrics"]))
    rows: list[tuple[object, ...]] = [
        ("", "ID", "RECEIVED", "NAME", "VERDICT", "TRIAL", "SCORED", *(n.replace("_", " ").upper() for n in names))
    ]
    for model in models:
        trial = "-" if model["trial_loss"] is None else f"{model['trial_loss']:.4f}"
        trial += "" if model["rival_loss"] is None else f" ({model['rival_loss']:.4f})"
        figures = (f"{model['metrics'][name]:.3f}" if name in model["metrics"] else "-" for name in names)
        known = (model["id"], model["received"][:10], model["name"], model["verdict"])
        rows.append(("serving" if model["serving"] else "", *known, trial, model["forecasts_scored"], *figures))
    is_tried = any(model["trial_loss"] is not None or model["forecasts_scored"] for model in models)
    print_table(rows if is_tried else [row[:5] for row in rows])
    if is_tried:
        say(f"\n{_LEGEND}")
