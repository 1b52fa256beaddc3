"""What a release has stored still opens. The checkpoint's own test is with those of resuming."""

import shutil
from pathlib import Path

import pytest

from paceline import api
from paceline.planner.catalogue.clusters import load_site
from paceline.spec.run.folder import RunFolder
from tests.support.stopping import log


@pytest.fixture(autouse=True)
def _in_format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures/format-1", tmp_path / "1"))
    shutil.copytree("checkpoints/step-00000002/model", "model")


def test_a_run_file_and_its_prepared_data_give_the_same_run_again():
    api.train(api.load_settings("run/run.toml", {"output.dir": "again"}))
    then, now = (log(RunFolder(Path(name))) for name in ("run", "again"))
    assert len(then) == 4 and sum(now, ()) == pytest.approx(sum(then, ()), rel=1e-4)


def test_a_run_folder_is_explained():
    diagnosis = api.diagnose("run")
    assert not diagnosis.warnings and {"goodput", "plan"} <= diagnosis.as_dict().keys()


def test_a_cluster_file_is_planned_for():
    values = {"model.name": "llama3-8b", "parallel.cluster": "cluster.toml"}
    assert api.plan(api.load_settings(None, values)).plans[0].devices == 512
    assert load_site("cluster.toml").slurm.partition == "gpu"
