"""Prepare, plan, train, evaluate and export with Flyte. A second run skips what is finished.

python examples/flyte_workflow.py examples/fine_tune.toml runs/tokens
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
def fine_tune(run: str, tokens: str) -> tuple[Dir, float]:
    run = tasks.prepare(run, tokens)
    inputs = tasks.fingerprint(run)
    trained = tasks.train(tasks.plan(run, inputs), inputs)
    return tasks.export(trained), tasks.evaluate(trained, run, inputs)


if __name__ == "__main__":
    flyte.init()  # on this machine; `flyte.init_from_config()` is for a cluster
    model, loss = flyte.run(fine_tune, Path(sys.argv[1]).read_text(), sys.argv[2]).outputs()
    print(f"Loss {loss:.4f}. The model is in {model.path}")
