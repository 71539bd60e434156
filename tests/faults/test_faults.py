"""A seeded few of the faults, done to one job of real processes. `make chaos` does them all, at every stage."""

import random

import pytest

from faults import catalogue
from faults.rig import Rig


@pytest.mark.slow
def test_a_job_comes_through_faults_with_every_round_once_and_every_ledger_whole(tmp_path):
    chance = random.Random(0)
    with Rig(tmp_path) as rig:
        rig.begin(rounds=100)
        catalogue.kill_server(rig, chance, "checkpoint")
        catalogue.shift_clock(rig, chance, "c")
        catalogue.freeze_site(rig, chance)
        catalogue.fill_sites_disk(rig, chance)
        catalogue.fill_servers_disk(rig, chance)
        catalogue.diverge(rig, chance)
        catalogue.exhaust_memory(rig, chance)
        for place in ("share", "mask"):
            catalogue.send_nonsense(rig, chance, place)
        catalogue.terminate(rig, chance, "a")
        catalogue.miss_the_end(rig, "b")
        rig.check_outcome()
    assert [path.name for path in (tmp_path / "server/state").rglob("*.safetensors*")] == ["model.safetensors"]
