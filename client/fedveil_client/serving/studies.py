"""Which study each model belongs to, and which study a command or a service is about."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedveil.commands.options import SiteStudy
from fedveil.errors import FedveilError
from fedveil.models.file import read_shared_model
from fedveil_client.ledger.history import History
from fedveil_client.serving.registry import UNKNOWN, ModelRegistry, NoModel, Study, Verdict
from fedveil_client.serving.site import dataset_named, open_site
from fedveil_client.settings import SiteSettings

log = logging.getLogger(__name__)


class ServedStudy:
    """The one study that a service or a command answers from. Once it has a model, no other study takes its place."""

    def __init__(self, settings: SiteSettings, task: str, name: str | None = None, dataset: str | None = None) -> None:
        """Takes the values of `--study` and `--dataset`. Raises FedveilError if they leave a choice."""
        self.settings, self.registry, self._name = settings, ModelRegistry(settings.state), name
        file_new_models(self.registry, settings)
        self.study = _choose(self.registry, settings, task, name, dataset)
        self.source = settings.datasets[self.study.dataset]

    def serving(self) -> str | None:
        return self.registry.serving(self.study)

    def candidates(self) -> list[str]:
        """The study's models that await a verdict and may start to serve by themselves, oldest first."""
        file_new_models(self.registry, self.settings)
        if self._name is None and self.serving() is None:
            # The first job to end may name a study. The data set stays, since its settings are in use.
            self.study = _choose(self.registry, self.settings, self.study.task, None, self.study.dataset)
        own = self.registry.models_of(self.study)
        return [model for model in self.registry.candidates() if model in own]

    def judge(self, model: str, verdict: Verdict, *, serves: bool) -> None:
        """Call it within the registry's `one_at_a_time`, together with `candidates`."""
        self.registry.judge(self.study, model, verdict, serves=serves)

    def first_or_chosen(self) -> str:
        """The serving model, where only the first serves by itself and each later one waits for the operator."""
        with self.registry.one_at_a_time():
            for model in self.candidates():
                is_first = self.serving() is None
                verdict = Verdict("the first model" if is_first else "waits for `fedveil site model use`")
                self.judge(model, verdict, serves=is_first)
            if (serving := self.serving()) is None:
                raise self.no_model()
            return serving

    def path_of(self, model: str) -> Path:
        """The shared model's file, which `fedveil.load_model` opens."""
        return self.registry.shared_path(model)

    def choice(self) -> object:
        """A value that changes when another model comes to serve."""
        return self.serving() or self.registry.all_serving()

    def no_model(self) -> NoModel:
        others = {study.name for study in self.registry.studies().values() if study.task == self.study.task}
        others -= {self.study.name, UNKNOWN}
        return NoModel(
            f"The site has no {self.study.task} model yet for the study {self.study.name}. It gets one when a job "
            f"that it joins ends.{' Its other studies are: ' + ', '.join(sorted(others)) + '.' if others else ''}"
        )


def open_study(site: SiteStudy, task: str, otherwise: str = "") -> ServedStudy:
    """The study that a command's options name. `otherwise` says what the command can take in place of a site."""
    return ServedStudy(open_site(site.config, otherwise), task, site.study, site.dataset)


def file_new_models(registry: ModelRegistry, settings: SiteSettings) -> None:
    """Notes the study of each model that has none yet. No later change of the settings moves it to another."""
    filed, chosen = registry.studies(), registry.chosen()
    if not (new := [model for model in (*registry.received(), *chosen) if model not in filed]):
        return
    history = History()
    # Without a ledger, no new model serves by itself, and the registry says why.
    with suppress(FedveilError):
        history = History.read(settings.state)
    for model in dict.fromkeys(new):
        try:
            job = read_shared_model(registry.shared_path(model)).job
        except FedveilError as error:
            log.warning("%s", error)
            # The operator's choice stands even so. Otherwise the next model would count as the study's first.
            if model in chosen:
                dataset = _dataset_of(model, chosen[model], None, settings, history)
                registry.file(model, Study(chosen[model], dataset, dataset))
            continue
        dataset = _dataset_of(model, job.task.kind, job.dataset, settings, history)
        registry.file(model, Study(job.task.kind, dataset, job.study or dataset))


def _dataset_of(model: str, task: str, named: str | None, settings: SiteSettings, history: History) -> str:
    if model in history.jobs:
        return history.jobs[model].terms.dataset
    # The site was away during the job, or has lost that ledger.
    if named:
        return named
    recorded = {name for name, table in history.datasets.items() if table.get("task") == task}
    possible = {*settings.datasets_of(task), *recorded, *(set(settings.retired_datasets) - history.datasets.keys())}
    return possible.pop() if len(possible) == 1 else UNKNOWN


def _choose(registry: ModelRegistry, settings: SiteSettings, task: str, name: str | None, dataset: str | None) -> Study:
    offered = settings.datasets_of(task)
    if dataset is not None or not offered:
        dataset_named(settings, dataset, task)
    filed = registry.studies()
    # A retired study counts too. Otherwise its service would answer from another's model after a restart.
    in_use = {*registry.all_serving()} | {
        study for model in registry.candidates() if (study := filed.get(model)) and study.dataset in offered
    }
    own = {Study(task, each, each) for each in offered}
    if name is None:
        taken = {(study.task, study.dataset) for study in in_use}
        possible = in_use | {study for study in own if (task, study.dataset) not in taken}
    else:
        possible = {study for study in (*filed.values(), *own) if study.name == name}
    possible = {study for study in possible if study.task == task and dataset in (None, study.dataset)}
    if not possible:
        if dataset is None and len(offered) > 1:
            known = _listed({study for study in in_use | own if study.task == task})
            raise FedveilError(f"The site has no study {name!r}. To wait for it, add --dataset. It has: {known}.")
        return Study(task, dataset or offered[0], name or "")
    if len(possible) > 1:
        how = "--study" if len({study.name for study in possible}) == len(possible) else "--study and --dataset"
        raise NoModel(f"The site has several studies of the task {task}. Name one with {how}: {_listed(possible)}.")
    if (study := possible.pop()).dataset not in offered:
        raise FedveilError(
            f"The settings no longer have the data set of the study {study}. To serve one of its models with another "
            "data set: fedveil site model use ID --dataset NAME"
        )
    return study


def _listed(studies: Collection[Study]) -> str:
    return ", ".join(sorted(map(str, studies)))
