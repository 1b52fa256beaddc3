"""The run folder, which is all that passes between commands."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.spec.errors import UserError
from paceline.spec.run_file import dump_settings
from paceline.spec.settings import RunSettings
from paceline.spec.source import read_json_object

RECORD_FORMAT = 1


@dataclass(frozen=True)
class TrainResult:
    run_dir: Path
    model_dir: Path
    steps: int
    skipped_steps: int
    tokens: int
    loss: float | None
    """Of the last step that was not skipped."""
    eval_loss: float | None
    train_time_s: float
    """In steps, without starting, evaluating and exporting."""
    tokens_per_s: float
    mfu: float | None
    peak_memory_gib: float
    step_time_s: float
    """Of a step of the planned size, leaving the first out."""
    predicted_step_time_s: float
    predicted_memory_gib: float


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def settings_file(self) -> Path:
        return self.path / "run.toml"

    @property
    def model_dir(self) -> Path:
        return self.path / "model"

    def require_unused(self) -> None:
        """Refuse a path that holds anything."""
        try:
            if self.settings_file.exists():
                held = "already holds a run"
            elif self.path.is_dir() and (entry := next(self.path.iterdir(), None)):
                held = f"is not empty (it holds {entry.name})"
            elif self.path.exists() and not self.path.is_dir():
                held = "is a file"
            else:
                return
        except OSError as error:
            held = f"cannot be read ({error.strerror})"
        raise UserError(f"--out {self.path} {held}. Choose a new folder; nothing was changed.")

    def create(self, settings: RunSettings) -> None:
        """Claim the folder for a run. Of two jobs that try at once, one is refused."""
        self.require_unused()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.settings_file.open("x", encoding="utf-8") as file:
                file.write(dump_settings(settings))
        except OSError as error:
            raise UserError(f"--out {self.path} cannot be written: {error.strerror}.") from None

    def record_plan(self, plan: Mapping[str, Any]) -> None:
        text = json.dumps({"format": RECORD_FORMAT, **plan}, indent=2)
        (self.path / "plan.json").write_text(text + "\n", encoding="utf-8")

    def plan(self) -> dict[str, Any]:
        return read_json_object(self.path / "plan.json")

    def record_metrics(self, metrics: Mapping[str, Any]) -> None:
        self._append("metrics.jsonl", metrics)

    def record_event(self, event: str, **facts: Any) -> None:
        self._append("events.jsonl", {"time": time.time(), "event": event, **facts})

    def metrics(self) -> list[dict[str, Any]]:
        return list(self._records("metrics.jsonl"))

    def events(self, event: str) -> list[dict[str, Any]]:
        return [record for record in self._records("events.jsonl") if record["event"] == event]

    def result(self) -> TrainResult:
        """The totals of a finished run."""
        steps = self.metrics()
        taken = [step for step in steps if "skipped" not in step]
        tokens, seconds = (sum(step[key] for step in steps) for key in ("tokens", "step_time_s"))
        useful = [step["mfu"] * step["step_time_s"] for step in steps if step["mfu"] is not None]
        plan, warm = self.plan(), taken[1:] or steps
        warm_tokens, warm_s = (sum(s[key] for s in warm) for key in ("tokens", "step_time_s"))
        return TrainResult(
            run_dir=self.path,
            model_dir=self.model_dir,
            steps=len(steps),
            skipped_steps=len(steps) - len(taken),
            tokens=tokens,
            loss=taken[-1]["loss"] if taken else None,
            eval_loss=steps[-1].get("eval_loss"),
            train_time_s=seconds,
            tokens_per_s=tokens / seconds,
            mfu=sum(useful) / seconds if useful else None,
            peak_memory_gib=max(step["peak_memory_gib"] for step in steps),
            step_time_s=warm_s / warm_tokens * plan["tokens_per_s"] * plan["step_time_s"],
            predicted_step_time_s=plan["step_time_s"],
            predicted_memory_gib=plan["peak_memory_gib"],
        )

    def _append(self, name: str, record: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        values = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in record.items()
        }
        line = json.dumps(values | {"format": RECORD_FORMAT}) + "\n"
        # One write to a file opened for appending, so that workers' lines never interleave.
        with (self.path / name).open("ab") as file:
            file.write(line.encode())

    def _records(self, name: str) -> Iterator[dict[str, Any]]:
        path = self.path / name
        if path.exists():
            with path.open(encoding="utf-8") as file:
                # A last line without its end is still being written, or its writer was killed.
                yield from (json.loads(line) for line in file if line.endswith("\n"))
