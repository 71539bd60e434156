"""A task that cheats by mistake costs accuracy, and never privacy."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedveil import simulate
from fedveil.errors import FedveilError
from fedveil.job.planning import plan_for
from fedveil.learning.weights import get_weights
from fedveil.plugin import Query, Score
from fedveil.plugin.scoring import ScoreSum
from fedveil.plugin.table.sums import WHOLE
from fedveil.privacy.bounds import Bound, Interval
from fedveil.privacy.randomness import Randomness
from fedveil.privacy.sensitivity import Statistic
from fedveil.secagg import fixed_point
from fedveil.wire.codec import GlobalModel
from fedveil.wire.site_pb2 import EVALUATION
from fedveil_cli.simulation.in_memory import join
from support.own_tasks import CPU, Plain, install, job_of, people, read_at_site, tables_of_job

ODD = 1e9


def with_odd_person(name="odd"):
    odd = pd.DataFrame({"person": [name], "day": ["2020-01-01"], "x": [ODD], "y": [1]})
    return pd.concat([people(60), odd], ignore_index=True)


def joined(job, frame, folder):
    folder.mkdir()
    records = read_at_site(job, frame, folder)
    return join(job, plan_for(job), records, CPU, Randomness.insecure_from_seed(0))


def fail():
    raise KeyError(f"a record's value: {ODD}")


@pytest.mark.parametrize(
    ("odd_result", "moves"),
    [
        (lambda: [ODD, -ODD], [WHOLE / math.sqrt(2), -WHOLE / math.sqrt(2), WHOLE]),
        (lambda: [math.nan, 1], [0, 0, 0]),
        (lambda: [math.inf, 1], [0, 0, 0]),
        (lambda: [1e308, 1e308], [0, 0, 0]),
        (lambda: [1, 2, 3], [0, 0, 0]),
        (lambda: "text", [0, 0, 0]),
        (fail, [0, 0, 0]),
        (exit, [0, 0, 0]),
    ],
)
def test_one_unit_moves_a_faulty_query_by_no_more_than_its_bound(monkeypatch, tmp_path, caplog, odd_result, moves):
    class Faulty(Plain):
        def queries(self):
            return {"q": Query(lambda rows: odd_result() if rows["x"][0] == ODD else [0.5, 0.25], bound=1, size=2)}

    install(monkeypatch, Faulty)
    job = job_of(epsilon=None)
    without = joined(job, people(60), tmp_path / "a").statistics["q"]
    moved = joined(job, with_odd_person(), tmp_path / "b").statistics["q"] - without

    assert without.tolist() == [30 * WHOLE, 15 * WHOLE, 60 * WHOLE]
    assert moved == pytest.approx(moves, abs=0.5)
    assert np.linalg.norm(moved) <= plan_for(job).release_of("q").sensitivity
    assert "1 unit(s)" in caplog.text
    assert str(ODD) not in caplog.text


@pytest.mark.parametrize("odd_result", [fail, lambda: None, lambda: [math.nan], lambda: [1.0, 2.0], lambda: [1e300]])
@pytest.mark.parametrize("method", ["features", "label"])
def test_a_unit_whose_example_is_unusable_is_left_out_alone(monkeypatch, tmp_path, method, odd_result):
    def faulty(self, rows):
        return odd_result() if rows["x"][0] == ODD else getattr(Plain, method)(self, rows)

    install(monkeypatch, type("Faulty", (Plain,), {method: faulty, "__module__": __name__}))
    examples = read_at_site(job_of(), with_odd_person(), tmp_path).examples

    assert examples.is_usable.tolist() == [True] * 60 + [False]
    assert examples.features[0][:60, 0].tolist() == pytest.approx(people(60)["x"][:60].tolist())


def test_a_function_that_overwrites_its_rows_reaches_no_other_function(monkeypatch, tmp_path):
    class Overwriting(Plain):
        def features(self, rows):
            rows.loc[:, ["x", "y"]] = 7.0
            return [0.0]

    install(monkeypatch, Overwriting)
    records = read_at_site(job_of(), people(20), tmp_path)

    assert records.examples.labels[:, 0].tolist() == people(20)["y"][:20].tolist()
    assert records.contributions["x"][:, 0] == pytest.approx(people(20)["x"][:20] * WHOLE / 4)


class Centring(nn.Linear):
    def forward(self, features):
        return super().forward(features + 100 * features.mean(0))


@pytest.mark.parametrize(
    "score",
    [
        lambda outputs, labels: 1e6 * outputs,
        lambda outputs, labels: outputs / (outputs.abs() < 1e3),
        lambda outputs, labels: nn.functional.one_hot(outputs.abs().long().flatten(), 5000)[:, 0],
    ],
)
def test_one_unit_moves_the_scores_of_a_network_that_mixes_rows_within_the_bound(monkeypatch, tmp_path, score):
    class Mixing(Plain):
        def model(self):
            return Centring(1, 1)

        def scores(self):
            return {"faulty": Score(score, bound=1)}

    install(monkeypatch, Mixing)
    job = job_of(epsilon=None, held_out=1.0)
    torch.manual_seed(0)
    model = GlobalModel(get_weights(Centring(1, 1)), np.zeros(job.task.build().summary_size))
    without, with_odd = (
        fixed_point.decode(joined(job, frame, tmp_path / name).contribution(EVALUATION, model))
        for name, frame in (("a", people(60)), ("b", with_odd_person()))
    )

    assert without[1] == without[3] == 60 * WHOLE
    # Each of the four sums is rounded to a whole number.
    assert np.linalg.norm(with_odd - without) <= plan_for(job).evaluation.sensitivity + 2


def test_a_score_whose_time_would_depend_on_a_record_is_refused(monkeypatch):
    class Branching(Plain):
        def scores(self):
            return {"recall": Score(lambda outputs, labels: outputs if labels[0] > 0 else 0 * outputs, bound=1)}

    install(monkeypatch, Branching)
    with pytest.raises(FedveilError, match=r"(?s)score.*torch\.where"):
        simulate(tables_of_job(), people(), progress=False)


def test_in_a_fixed_table_a_row_whose_outputs_become_nan_moves_the_sum_within_the_diameter():
    statistic = Statistic("check", Bound.of(Interval(0, 100), Interval(20, 20)), 0.1, "", changes_rows=True)

    def total(output):
        def scorer(outputs, labels):
            return torch.cat([outputs, outputs.new_full((1,), 20)])

        return ScoreSum(statistic, scorer)(torch.tensor([5, output]), torch.zeros(2), torch.ones(2, dtype=bool))

    assert (total(100.0) - total(math.nan)).tolist() == [statistic.sensitivity, 0]
