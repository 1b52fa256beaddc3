"""Train, and preview what would be trained on."""

from paceline.api.checks import check, check_places, for_rl, require_inputs
from paceline.api.running import run_training
from paceline.spec.errors import UserError
from paceline.spec.run.preview import Preview
from paceline.spec.run.result import TrainResult
from paceline.spec.settings.sections import RunSettings


def preview(settings: RunSettings, samples: int = 3) -> Preview:
    """Read and tokenize the data as `train` would, without fetching weights or loading torch."""
    from paceline.data.loading.loader import load_data, notices_of
    from paceline.data.loading.preview import preview_data
    from paceline.rl.preview import with_rewards

    require_inputs(settings, needs_output=False)
    source = check(settings)
    check_places(settings)
    data = load_data(settings, source)
    found = preview_data(data, notices_of(data, settings, source), samples, settings.training.rows)
    return with_rewards(found, settings.rl, data) if settings.training.is_rl else found


def preview_rl(settings: RunSettings, samples: int = 3) -> Preview:
    """Read the prompts as `rl` would, and score the data's own answers with the rewards."""
    return preview(for_rl(settings), samples)


def rl(settings: RunSettings, *, accept_changes: bool = False) -> TrainResult:
    """Reinforcement learning from `settings.rl.rewards`. In all else it is like `train`."""
    settings = for_rl(settings)
    require_inputs(settings, needs_output=True)
    return run_training(settings, accept_changes)


def train(settings: RunSettings, *, accept_changes: bool = False) -> TrainResult:
    """Train, and leave the model and the run's records in `settings.output.dir`.

    If that folder holds a run, it is resumed. Settings that would alter its maths are refused,
    unless `accept_changes`. Under a launcher such as torchrun, every worker calls this.

    On a CPU it tells the process's allocator to keep the memory that it frees.

    Raises `UserError` before step 1 for a mistake in the input, `RunError` later, and `Stopped`
    once it has saved after SIGTERM or Ctrl-C.
    """
    require_inputs(settings, needs_output=True)
    if settings.training.is_rl:
        raise UserError(f"--objective {settings.training.objective} is for `paceline rl`.")
    return run_training(settings, accept_changes)
