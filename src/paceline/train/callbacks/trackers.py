"""Copy metrics to TensorBoard and Weights & Biases."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from paceline.spec.credentials import redacted
from paceline.spec.errors import RunError
from paceline.spec.run.folder import RunFolder
from paceline.spec.settings.sections import RunSettings

Tracker = Callable[[int, Mapping[str, float]], None]


def open_trackers(
    settings: RunSettings, folder: RunFolder, steps_done: int, cleanup: ExitStack
) -> list[Tracker]:
    trackers = []
    if settings.output.tensorboard:
        trackers.append(_tensorboard(folder, steps_done, cleanup))
    if settings.output.wandb_project:
        trackers.append(_wandb(settings, folder, cleanup))
    return trackers


def _tensorboard(folder: RunFolder, steps_done: int, cleanup: ExitStack) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    path = folder.path / "tensorboard"
    first_lost = steps_done + 1 if path.exists() else None
    writer = cleanup.enter_context(SummaryWriter(str(path), purge_step=first_lost, flush_secs=10))

    def track(step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return track


def _wandb(settings: RunSettings, folder: RunFolder, cleanup: ExitStack) -> Tracker:
    import wandb

    try:
        run = wandb.init(
            project=settings.output.wandb_project,
            name=folder.path.name,
            id=f"paceline-{round(folder.events()[0]['time'] * 1e6):x}",  # the same in each job
            resume="allow",
            dir=folder.path,
            config=redacted(settings.model_dump()),
        )
    except wandb.errors.Error as error:
        raise RunError(f"Weights & Biases did not start: {error}") from None
    cleanup.enter_context(run)
    # Its own step only grows, so it would ignore the steps that are taken again after a fault.
    run.define_metric("*", step_metric="step")
    return lambda step, values: run.log({**values, "step": step})
