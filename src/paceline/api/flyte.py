"""Tasks for Flyte 2. Runs pass between them as the text of a run file.

`$PACELINE_IMAGE` names their image, and `task.override(resources=...)` gives one its GPUs.
"""

import os
import tempfile
from pathlib import Path

import paceline
from paceline import api
from paceline.api.checks import infer_objective
from paceline.spec.errors import require_extra
from paceline.spec.settings.run_file import dump_settings, override
from paceline.spec.settings.sections import ModelSettings

require_extra("flyte", "paceline.api.flyte")

import flyte  # noqa: E402
from flyte.io import Dir  # noqa: E402

__all__ = ["environment", "evaluate", "export", "fingerprint", "plan", "prepare", "train"]

environment = flyte.TaskEnvironment(
    name="paceline",
    image=os.environ.get("PACELINE_IMAGE", "auto"),
    cache=flyte.Cache("auto", salt=paceline.__version__),
)


@environment.task(cache="disable", retries=3)
def prepare(run: str, out: str, shard: int = 0, shards: int = 1) -> str:
    """Tokenize into `out`, which all tasks must see, and return the run. Done parts are kept."""
    settings = _settings(run)
    folders = [str(each.data_dir) for each in api.prepare(settings, out, shard=(shard, shards))]
    names = [f"data.mixture.{name}.data" for name in settings.data.mixture] or ["data.train"]
    return dump_settings(override(settings, dict(zip(names, folders, strict=True))))


@environment.task(cache="disable")
def fingerprint(run: str) -> str:
    """A digest of the data, the weights and the rewards. A cache sees only their names in `run`."""
    from paceline.data.loading.loader import load_data
    from paceline.data.tokenization.changed_model import open_model
    from paceline.model.weight_files import WeightFiles
    from paceline.spec.functions import digest_of

    settings = _settings(run)
    source = open_model(settings, weights=False)
    data = load_data(settings, source).datasets
    has_files = not (source.revision or settings.model.from_scratch)
    weights = WeightFiles(source).digest() if has_files else source.revision
    held_out = data.eval and data.eval.digest
    return f"{data.train.digest} {held_out} {weights} {digest_of(settings.rl)}"


@environment.task
def plan(run: str, inputs: str) -> str:
    """Return the run with its plan, or fail if nothing fits. `inputs` is the fingerprint."""
    settings = _settings(run)
    return dump_settings(api.planned_settings(settings, api.plan(settings)))


@environment.task(retries=3)
def train(run: str, inputs: str) -> Dir:
    """Train, and return the run folder. A retry resumes if its checkpoints outlive the pod."""
    settings = _settings(run)
    if not settings.output.dir:
        settings = override(settings, {"output.dir": tempfile.mkdtemp(prefix="paceline-")})
    result = (api.rl if settings.training.is_rl else api.train)(settings)
    return Dir.from_local_sync(result.run_dir)


@environment.task
def export(run: Dir, merge: bool = False) -> Dir:
    """A Hugging Face folder, from the run's last checkpoint."""
    result = api.export(run.download_sync(), tempfile.mkdtemp(prefix="paceline-"), merge=merge)
    return Dir.from_local_sync(result.model_dir)


@environment.task
def evaluate(model: Dir, run: str, inputs: str) -> float:
    """The loss of a model or a run folder on the run's `data.eval`, or else its training data."""
    own = {f"model.{key}": value for key, value in ModelSettings(name=model.download_sync())}
    return api.evaluate(override(_settings(run), own)).loss


def _settings(run: str) -> api.RunSettings:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "run.toml")).write_text(run, encoding="utf-8")
        settings = api.load_settings(file)
    return infer_objective(settings)
