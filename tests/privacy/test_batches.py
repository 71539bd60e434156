"""No unit may change the work of a step, or how another is rounded, even under weights that magnify the last bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch import nn

from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.batches import Batches, outputs_for_all
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.dpsgd.cuda_graph import recorder_for
from fedveil.privacy.dpsgd.graphed_step import GraphedStep
from fedveil.privacy.dpsgd.step import private_gradients
from fedveil.privacy.dpsgd.table import BLANK, Table
from fedveil.privacy.randomness import Randomness
from fedveil_tasks.nephropathy import model as nephropathy
from support.hospital import EVERY_MODALITY, kidney_job
from support.oracle import DEVICES
from support.tape import TapeRecorder

PLAN = TrainingRound(steps=1, sample_rate=1, clip=1, noise_multiplier=0, rows_changed=None)
ROWS, BOUND = 257, 301


class Uneven(nn.Module):
    """Plays a kernel that rounds every third slot in another way, and weights under which that decides the output."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 1), nn.Linear(1, 1)

    def forward(self, rows):
        values, is_third = self.first(rows[:, :5]), rows[:, 5:]
        residue = (values * (1 + is_third * 2.0**-22) - values).detach()
        return self.last(values + 1e9 * residue)


class TellingItsSlot(Table):
    """A model cannot see its slot as a kernel can, so the last column tells it."""

    def fetch(self, numbers):
        features, labels = super().fetch(numbers)
        features[:, -1] = torch.arange(len(numbers), device=numbers.device) % 3 == 0
        return features, labels


def uneven(_):
    return Uneven(), 6


def cancelling(seed, task=None):
    """The fusion layer's units are equal, and the heads weigh them with huge numbers that add up to zero."""
    torch.manual_seed(seed)
    model = kidney_job(task=(task or {}) | {"fusion": 9}).task.build().model()
    model.fusion.weight.data[:], model.fusion.bias.data[:] = model.fusion.weight.data[0].clone(), 3
    model.heads.scores.weight.data[:, :9] = adding_up_to_zero(9)
    return model, model.layout.width


def with_every_modality(seed):
    return cancelling(seed, EVERY_MODALITY)


def behind_two_relus(seed):
    """The same in the fusion layer, where one set of made-up weights could switch off all that shows it."""
    torch.manual_seed(seed)
    task = {"outputs": ["detection", "progression"], "fusion": 2, "width": 15, "features": ["age", "hba1c", "bun"]}
    model = kidney_job(task=task).task.build().model()
    encoder = model.encoders["records"][0]
    encoder.weight.data[:], encoder.bias.data[:] = encoder.weight.data[0].clone(), 0.3
    model.fusion.weight.data[:], model.fusion.bias.data[:] = adding_up_to_zero(15), 0
    return model, model.layout.width


def adding_up_to_zero(count):
    weights = (torch.randn(count) * 2**10).round() * 2**22
    weights[0] -= weights.sum()
    return weights


def neighbours(build, seed, device="cpu"):
    """The model, and tables with and without the first unit."""
    torch.manual_seed(seed)
    model, width = build(seed)
    features, outcomes = torch.rand(ROWS, width).to(device), torch.randint(2, (ROWS, 3)).float().to(device)
    kind = TellingItsSlot if build is uneven else Table
    return model.to(device), [kind(features[first:], outcomes[first:], 100, most_units=BOUND) for first in (0, 1)]


def coupled(seed, is_first_absent):
    """Gives each unit the same slot in both tables. The slots are uniform either way, so this loses nothing."""
    randomness = Randomness.insecure_from_seed(seed)
    uniform = randomness.permutation
    randomness.permutation = lambda count: (uniform(count) - is_first_absent) % count
    return randomness


def step(model, table, randomness, is_recorded):
    clipper = Clipper(model, nephropathy.losses)
    if not is_recorded:
        return next(private_gradients(clipper, table, PLAN, randomness))
    gradient = table.labels.new_zeros(clipper.weight_count)
    recorded = GraphedStep(clipper, table, PLAN, gradient.copy_, recorder_for(gradient.device) or TapeRecorder())
    recorded.take(randomness)
    return gradient


def clips_moved(build, seed, device="cpu", is_recorded=False):
    model, tables = neighbours(build, seed, device)
    whole, fewer = (step(model, table, coupled(seed, number), is_recorded) for number, table in enumerate(tables))
    return 100 * float((whole - fewer).norm())


def batches_of(visits, rate, bound):
    rows = torch.zeros(sum(visits), 1)
    table = Table(rows, rows, 1, np.array(visits, int), bound)
    return Batches(table, rate, 2**20)


def draws_of(batches, count):
    randomness = Randomness.insecure_from_seed(0)
    return np.array([batches.draw(randomness).ravel() for _ in range(count)])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_recorded", [False, True], ids=["plain", "recorded"])
@pytest.mark.parametrize("build", [uneven, cancelling, with_every_modality, behind_two_relus])
def test_one_unit_moves_the_sum_by_the_clip_at_most(build, is_recorded, device):
    assert max(clips_moved(build, seed, device, is_recorded) for seed in range(2)) <= 1


def test_in_slots_that_are_filled_in_order_it_would_move_it_by_more():
    model, tables = neighbours(uneven, 1)
    (in_order := Randomness.insecure_from_seed(0)).permutation = np.arange
    whole, fewer = (step(model, table, in_order, is_recorded=False) for table in tables)
    assert 100 * (whole - fewer).norm() > 2


@pytest.mark.parametrize("build", [uneven, cancelling, with_every_modality])
def test_one_unit_changes_one_slot_of_the_outputs_that_are_scored(build):
    model, tables = neighbours(build, 0)
    whole, fewer = (outputs_for_all(model, table, coupled(0, number)) for number, table in enumerate(tables))
    assert (int(whole[2].sum()), int(fewer[2].sum())) == (ROWS, ROWS - 1)
    assert torch.equal(whole[0][fewer[2]], fewer[0][fewer[2]])


@pytest.mark.parametrize("others", [0, 2])
def test_the_slots_of_two_units_are_uniform_whoever_else_is_there(others):
    draws = draws_of(batches_of([1] * (others + 2), 1, bound=5), 3000)
    pairs = 5 * (draws == others).argmax(1) + (draws == others + 1).argmax(1)
    assert chisquare(np.bincount(pairs, minlength=25)[~np.eye(5, dtype=bool).ravel()]).pvalue > 0.01


def test_a_unit_is_drawn_at_the_rate_with_one_of_its_rows():
    draws = draws_of(batches_of([1, 4, 1], 0.3, bound=40), 4000)
    assert ((draws >= 1) & (draws <= 4)).sum(1).max() == 1
    np.testing.assert_allclose(np.bincount(draws[draws != BLANK]) / 4000, [0.3, *[0.075] * 4, 0.3], atol=0.02)


def test_a_sample_that_does_not_fit_is_drawn_again_whether_or_not_its_units_are_blank():
    for visits in ([], [1] * 40):
        batches, randomness = batches_of(visits, 0.05, bound=40), Randomness.insecure_from_seed(0)
        samples = iter([np.arange(40), np.array([3])])
        randomness.poisson_sample = lambda *_, samples=samples: next(samples)
        assert sorted(batches.draw(randomness).ravel()) == [BLANK] * 6 + [3 if visits else BLANK]
        assert next(samples, None) is None


def test_a_withdrawn_unit_is_never_drawn_and_changes_no_shape():
    batches = batches_of([2, 3, 1], 1, bound=5)
    batches.table.withdraw(np.array([1]))
    draws = draws_of(batches, 50)
    assert (draws.shape, set(draws.ravel())) == ((50, 5), {BLANK, 0, 1, 5})


def test_the_stand_in_has_the_same_shape_and_no_record():
    real = batches_of([2, 3, 1], 0.5, bound=50)
    table = replace(real.table, features=real.table.features + 1).without_units()
    blank = Batches(table, 0.5, 2**20)
    ((features, _, is_filled),) = blank.filled(blank.draw(Randomness.insecure_from_seed(0)))
    assert (len(features), bool(features.any()), bool(is_filled.any())) == (real.slots, False, False)


@pytest.mark.parametrize("most", [1, 50, 200])
def test_a_batch_that_does_not_fit_the_memory_is_split_evenly_and_loses_no_unit(most):
    batch = Batches(batches_of([1] * 400, 1, bound=411).table, 1, most).draw(Randomness.insecure_from_seed(0))
    assert batch.shape == {1: (411, 1), 50: (9, 46), 200: (3, 138)}[most]
    assert sorted(batch[batch != BLANK]) == list(range(400))
