"""Plan, train and export as a Flyte workflow. A second run skips the steps that are finished.

python examples/flyte_workflow.py examples/fine_tune.toml
"""

import sys
from pathlib import Path

import flyte
from flyte.io import Dir

from paceline.api import flyte as tasks

environment = flyte.TaskEnvironment(
    name="fine-tuning", image=tasks.environment.image, depends_on=[tasks.environment]
)


@environment.task
def fine_tune(run: str) -> Dir:
    inputs = tasks.fingerprint(run)
    return tasks.export(tasks.train(tasks.plan(run, inputs), inputs))


if __name__ == "__main__":
    flyte.init()  # on this machine; `flyte.init_from_config()` is for a cluster
    done = flyte.run(fine_tune, run=Path(sys.argv[1]).read_text())
    print(f"The model is in {done.outputs()[0].path}")
