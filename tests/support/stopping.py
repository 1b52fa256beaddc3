"""Break runs off at chosen steps."""

import os
import signal
from contextlib import contextmanager

import pytest

from paceline import api
from paceline.train.trainer import Trainer


@contextmanager
def before_step(step, action):
    real = Trainer.step

    def patched(trainer, *arguments):
        if trainer.progress.step + 1 == step:
            action()
        return real(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", patched)
        yield


def train_until(step, settings, is_victim=True, command=api.train, **options):
    """SIGTERM comes during that step."""
    send = (lambda: os.kill(os.getpid(), signal.SIGTERM)) if is_victim else lambda: None
    with before_step(step, send), pytest.raises(api.Stopped, match=f"Step {step} is"):
        command(settings, **options)


def log(folder, *names):
    names = names or ("step", "tokens", "lr", "loss", "grad_norm")
    return [tuple(step[name] for name in names) for step in folder.metrics()]


def weights(folder):
    (path,) = folder.model_dir.glob("*.safetensors")
    return path.read_bytes()
