import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lifelines.utils import concordance_index

from fedveil.job import Personalisation
from fedveil.learning.local import LocalTrainer
from fedveil.learning.rounds import first_model
from fedveil.learning.weights import get_weights
from fedveil.privacy.accounting import TrainingRound
from fedveil.privacy.dpsgd.clipping import Clipper
from fedveil.privacy.dpsgd.step import private_gradients
from fedveil.privacy.dpsgd.table import Table
from fedveil.privacy.randomness import Randomness
from fedveil_tasks.nephropathy.model import losses, predict, risks
from fedveil_tasks.nephropathy.personal import personalise
from fedveil_tasks.nephropathy.scoring import concordance, score
from fedveil_tasks.nephropathy.simulated import _draw_fundus
from support.hospital import CPU, EVERY_MODALITY, examples_in, kidney_job
from support.oracle import DEVICES, clipped_sum, opacus_clipped_sum

DENSE = {key: EVERY_MODALITY[key] for key in ("outputs", "features", "text")}


def problem(files, task, **cohort):
    spec = kidney_job(task=task).task
    return first_model(spec.build().model, 0), files.simulated(spec, **cohort)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clip", [0.1, 2.0, 1000.0])
@pytest.mark.parametrize("task", [DENSE, EVERY_MODALITY], ids=["dense", "transformer and CNNs"])
def test_the_clipped_sum_equals_opacus(files, task, clip, device):
    model, examples = problem(files, task)
    given = model.to(device), losses, examples.inputs[torch.arange(30)].to(device), examples.outcomes.to(device), clip
    torch.testing.assert_close(clipped_sum(*given), opacus_clipped_sum(*given), rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_no_row_changes_what_another_adds_even_if_it_is_not_finite(files, device):
    model, examples = problem(files, EVERY_MODALITY)
    rows, outcomes = examples.inputs[torch.arange(12)].to(device), examples.outcomes[:12].to(device)
    model, blocks = model.to(device), model.layout.blocks.values()
    for row, block in enumerate(blocks):
        rows[row, block.stop - 1] = math.inf if row % 2 else math.nan
    alone = [clipped_sum(model, losses, rows[[row]], outcomes[[row]], 0.5) for row in range(len(blocks), 12)]
    torch.testing.assert_close(clipped_sum(model, losses, rows, outcomes, 0.5), sum(alone))


@pytest.mark.parametrize("task", [DENSE, EVERY_MODALITY], ids=["dense", "transformer and CNNs"])
def test_an_empty_batch_and_an_empty_hospital_are_no_special_case(files, task):
    model, examples = problem(files, task)
    nobody = examples.of_patients(np.zeros(30, bool))
    table, plan = Table(nobody.inputs.on(CPU), nobody.outcomes, 10, nobody.visits_of), TrainingRound(1, 1, 1, 0, None)
    assert not next(private_gradients(Clipper(model, losses), table, plan, Randomness.insecure_from_seed(0))).any()
    assert predict(model, nobody.inputs).shape == (0, 6)


def test_a_modality_that_a_hospital_lacks_gets_no_gradient_from_it(files):
    model, examples = problem(files, EVERY_MODALITY, hospitals=["simulated-rural"])
    losses(model(examples.inputs[torch.arange(30)]), examples.outcomes).sum().backward()
    learns = {name for name, encoder in model.encoders.items() if any(each.grad.any() for each in encoder.parameters())}
    assert learns == {"records", "series", "text"}


@pytest.mark.parametrize(
    ("outcome", "likelihood"),
    [
        ((1, -1, -1), 0.7),
        ((0, -1, -1), 0.3),
        ((-1, 1, 0), 0.1),
        ((-1, 1, 1.5), 0.9 * 0.2),
        ((-1, 1, 2), 0.9 * 0.2),
        ((-1, 0, 1.5), 0.9 * 0.8**0.5),
        ((-1, 1, 7), 0.9 * 0.8 * 0.5),
        ((1, 0, 1), 0.7 * 0.9),
    ],
)
def test_the_loss_is_the_likelihood_with_censoring(outcome, likelihood):
    outputs = torch.tensor([[0.7, 0.1, 0.2, 0.5]]).logit()
    assert losses(outputs, torch.tensor([outcome]).float()).item() == pytest.approx(-math.log(likelihood), rel=1e-5)
    assert risks(outputs)[0] == pytest.approx([0.7, 0.1, 1 - 0.9 * 0.8, 1 - 0.9 * 0.8 * 0.5])


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.booleans()), min_size=1, max_size=40))
def test_the_c_index_is_that_of_lifelines(patients):
    risk, years, event = np.array(patients, float).T
    try:
        expected = pytest.approx(concordance_index(years, -risk, event))
    except ZeroDivisionError:
        expected = None
    assert concordance(risk, years, event) == expected


def test_personalising_is_held_by_its_proximity_and_its_scope(files):
    shared, examples = problem(files, DENSE, patients=200)
    before = get_weights(shared)

    def fit(**settings):
        return personalise(shared, examples, Personalisation(steps=60, **settings))

    def loss(model):
        return losses(predict(model, examples.inputs), examples.outcomes).mean()

    loose, tight, head = fit(proximity=0.0), fit(proximity=1e4), fit(proximity=0.0, scope="head")
    assert loss(loose) < loss(head) < loss(tight) < loss(shared)
    assert np.linalg.norm(get_weights(tight) - before) < 0.1 * np.linalg.norm(get_weights(loose) - before)
    changed = {
        name.split(".")[0] for name, value in head.state_dict().items() if not value.equal(shared.state_dict()[name])
    }
    assert changed == {"heads"}
    np.testing.assert_array_equal(get_weights(shared), before)


@pytest.mark.parametrize("rows", [1, 2])
def test_the_narrowest_network_takes_a_batch_of_any_size(rows):
    """Or a site's failure would tell the server how many patients were drawn."""
    narrowest = {"encoder": "cnn", "size": 16, "channels": [4] * 6, "width": 1, "most": 1}
    task = {"fundus": narrowest, "series": {"features": ["bun"], "steps": 2, "width": 1}, "width": 1, "fusion": 1}
    model = kidney_job(task=task).task.build().model()
    given = torch.ones(rows, model.layout.width)
    assert clipped_sum(model, losses, given, torch.ones(rows, 3), 1).norm() <= rows * 1.0001
    assert len(model(given)) == rows


def test_the_cnn_learns_from_pixels_alone_with_noise(files):
    random, rows = np.random.default_rng(0), ["id,dkd,fundus"]
    for patient in range(600):
        _draw_fundus(4 * (patient % 2) - 1.5, random).save(files.folder / f"{patient}.png")
        rows.append(f"{patient},{patient % 2},{patient}.png")
    cnn = {"encoder": "cnn", "size": 32, "channels": [4, 8], "width": 2, "most": 1}
    spec = kidney_job(task={"features": [], "fundus": cnn}).task
    everyone, model = examples_in(files.charts("\n".join(rows)), spec), first_model(spec.build().model, 0)
    trained, held_out = (everyone.of_patients((np.arange(600) < 500) == is_trained) for is_trained in (True, False))
    plan = TrainingRound(steps=60, sample_rate=0.4, clip=1, noise_multiplier=1, rows_changed=None)
    table = Table(trained.inputs.on(CPU), trained.outcomes, 500)
    LocalTrainer(model, losses, table, plan, 0.02, Randomness.insecure_from_seed(0)).update(get_weights(model))
    assert score(spec, predict(model, held_out.inputs), held_out.outcomes)["auc"] > 0.9
