import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.examples import write_chats
from tests.support.island import island

EXAMPLE = Path(__file__).parents[2] / "examples/flyte_workflow.py"


@pytest.mark.slow
def test_the_workflow_skips_finished_steps_until_the_data_changes(project):
    text = (project.path / "run.toml").read_text().partition("[parallel]")[0]
    (project.path / "run.toml").write_text(text.replace("steps = 40", "steps = 2"))

    def exported(place, tokens="tokens"):
        done = place.run(
            sys.executable,
            EXAMPLE,
            "run.toml",
            tokens,
            cwd=project.path,
            TMPDIR=project.scratch.as_posix(),
        )
        return re.search("The model is in (.*)", done.stdout)[1], "step 2/2" in done.stderr

    with island(project.scratch) as place:
        (first, has_trained), second = exported(place), exported(place)
        write_chats(project.data, 13)
        shutil.rmtree(project.path / "tokens")
        third, has_trained_again = exported(place)
    assert has_trained and second == (first, False) and has_trained_again and third != first
    before, after = (oracle.load(x).lm_head.weight for x in (project.model, first))
    assert 0 < (after - before).abs().max() < 0.01
