"""`fedveil site model`: the models that a site has received, and which of them serves each study."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedveil.commands.options import DEFAULT_SITE_CONFIG, AsJson, SiteConfig, command_group
from fedveil.commands.output import say
from fedveil.errors import FedveilError
from fedveil_cli.options import site_settings

if TYPE_CHECKING:
    from fedveil_client.serving.registry import ModelRegistry, Study
    from fedveil_client.settings import SiteSettings

app = command_group("The models that the site has received, and which of them serves each study.")

_ID = "Its id, as `fedveil site model list` shows it."


@app.command("list")
def list_models(
    study: Annotated[str | None, Option(help="Only this study's.", metavar="NAME")] = None,
    config: SiteConfig = DEFAULT_SITE_CONFIG,
    as_json: AsJson = False,
) -> None:
    """List each study's models, oldest first, with why each serves or not, and how it has fared."""
    from fedveil_cli.views.models import show_models

    settings = site_settings(config)
    registry = _registry(settings)
    if study is not None:
        _studies_named(study, registry)
    show_models(registry, settings, study, as_json=as_json)


@app.command()
def use(
    model: Annotated[str, Argument(help=_ID, metavar="ID")],
    study: Annotated[str | None, Option(help="Move the model to this study, which may be new.", metavar="NAME")] = None,
    dataset: Annotated[str | None, Option(help="Move the model to this data set.", metavar="NAME")] = None,
    config: SiteConfig = DEFAULT_SITE_CONFIG,
) -> None:
    """Let this model serve its study, as to roll back. The study's running service takes it up within seconds."""
    from fedveil.models.file import read_shared_model

    settings = site_settings(config)
    registry = _registry(settings, holding=model)
    read_shared_model(registry.shared_path(model))
    own = registry.studies()[model]
    target = _moved(own, study, dataset, settings)
    if target != own and registry.serving(own) == model and own.dataset in settings.datasets:
        raise FedveilError(f"Model {model} serves the study {own}. Let another serve that study before you move it.")
    before = registry.serving(target)
    registry.use(target, model)
    instead = "" if before in (None, model) else f", in place of {before}"
    say(f"Model {model} now serves the study {target}{instead}.")


@app.command()
def export(
    out: Annotated[Path, Option(help="A new or empty folder.", metavar="DIR")],
    model: Annotated[str | None, Argument(help=f"{_ID} Without it, the one that serves.", metavar="[ID]")] = None,
    study: Annotated[str | None, Option(help="The study whose serving model to write.", metavar="NAME")] = None,
    config: SiteConfig = DEFAULT_SITE_CONFIG,
) -> None:
    """Write a shared model as a folder that stands alone, with its card. The site's personalised one stays here."""
    from fedveil.models.folder import CARD_MARKDOWN, write_model_folder

    if model is not None and study is not None:
        raise FedveilError("Give an ID or --study, not both.")
    registry = _registry(site_settings(config), holding=model)
    model = model or _serving(study, registry)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedveilError(f"--out: {out} is not an empty folder, and is left as it is.")
    write_model_folder(registry.shared_path(model), out, model)
    say(f"Wrote model {model} to {out}. Read {out / CARD_MARKDOWN} before you pass it on.")


def _registry(settings: "SiteSettings", holding: str | None = None) -> "ModelRegistry":
    from fedveil_client.serving.registry import ModelRegistry
    from fedveil_client.serving.studies import file_new_models

    registry = ModelRegistry(settings.state)
    if holding is not None and holding not in registry.received():
        raise FedveilError(f"There is no model {holding!r}. `fedveil site model list` shows them all.")
    file_new_models(registry, settings)
    return registry


def _moved(own: "Study", name: str | None, dataset: str | None, settings: "SiteSettings") -> "Study":
    """The study that the options make of a model's own."""
    from fedveil_client.serving.registry import Study
    from fedveil_client.serving.site import dataset_named

    if name is not None and not (0 < len(name) <= 200 and name.isprintable()):
        raise FedveilError("--study: a name is 1 to 200 printable characters.")
    if dataset is None and own.dataset not in settings.datasets_of(own.task):
        raise FedveilError(
            f"The settings have no data set of the study {own}. Name the one whose records the model is for with "
            f"--dataset: {', '.join(settings.datasets_of(own.task)) or 'the site has none of its task'}."
        )
    dataset = dataset_named(settings, dataset or own.dataset, own.task)
    return Study(own.task, dataset, name or (dataset if own.name == own.dataset else own.name))


def _studies_named(name: str | None, registry: "ModelRegistry") -> set["Study"]:
    every = set(registry.studies().values())
    if not (named := {study for study in every if name in (None, study.name)}):
        known = f"The studies with models are: {', '.join(sorted(map(str, every)))}."
        raise FedveilError(f"There is no model of the study {name!r}. {known}" if every else "There is no model yet.")
    return named


def _serving(name: str | None, registry: "ModelRegistry") -> str:
    studies = _studies_named(name, registry)
    if len(studies) > 1:
        how = "a model's ID" if name else "a model's ID, or one study with --study"
        raise FedveilError(f"There are several studies. Give {how}: {', '.join(sorted(map(str, studies)))}.")
    if (model := registry.serving(study := studies.pop())) is None:
        raise FedveilError(f"No model serves the study {study} yet. Give an ID from `fedveil site model list`.")
    return model
