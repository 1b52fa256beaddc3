"""Paceline's public Python API, with `api.kernels`. Every other module is private.

from paceline import api

settings = api.load_settings("run.toml", {"optimizer.lr": 1e-4})
result = api.train(settings)

Importing this is quick: each name loads what it needs, such as torch, when it is first used.
"""

import ast
import functools
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.api.checkpoints import ExportResult, export, fork_settings
    from paceline.api.diagnosing import diagnose
    from paceline.api.evaluating import evaluate
    from paceline.api.measuring import probe, profile, profile_model, profile_step
    from paceline.api.planning import plan, plan_serving, plan_table, planned_settings
    from paceline.api.preparing import PrepareResult, prepare
    from paceline.api.serving import serve
    from paceline.api.submitting import SubmitResult, cancel, logs, status, submit, submit_prepare
    from paceline.api.training import preview, preview_rl, rl, train
    from paceline.checkpoint.checkpointer import Checkpointer, Saved
    from paceline.diagnose.findings import Diagnosis, Finding
    from paceline.evaluation.worker import EvalResult
    from paceline.health.detector import Detector, Slowdown
    from paceline.inference.completion import Completion
    from paceline.inference.engine import Engine
    from paceline.inference.options import EngineSettings, Sampling
    from paceline.measure.records import ModuleProfile, Profile
    from paceline.planner.plans import Plan, PlanReport
    from paceline.planner.serving import ServingPlan, ServingReport
    from paceline.planner.table import RowPrediction
    from paceline.rehearsal.records import OperatorProfile, StepProfile
    from paceline.rl.environments import Environment
    from paceline.spec.cluster.devices import Cluster
    from paceline.spec.errors import CheckpointError, RunError, Stopped, UserError
    from paceline.spec.run.result import Passage, Preview, RewardCheck, TrainResult
    from paceline.spec.settings.run_file import load_settings, save_settings
    from paceline.spec.settings.sections import RunSettings
    from paceline.submit.jobs import JobStatus
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_homes()[name]), name)

    def __dir__() -> list[str]:
        return __all__


@functools.cache
def _homes() -> dict[str, str]:
    """Each name's module, read from the imports above, as scientific Python's lazy_loader does."""
    nodes = ast.walk(ast.parse(Path(__file__).read_bytes()))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in imports for alias in node.names}


__all__ = [
    "CheckpointError", "Checkpointer", "Cluster", "Completion", "Detector", "Diagnosis", "Engine",
    "EngineSettings", "Environment", "EvalResult", "ExportResult", "Finding", "JobStatus",
    "ModuleProfile", "OperatorProfile", "Passage", "Plan", "PlanReport", "PrepareResult",
    "Preview", "Profile", "RewardCheck", "RowPrediction", "RunError", "RunSettings", "Sampling",
    "Saved", "ServingPlan", "ServingReport", "Slowdown", "StepProfile", "Stopped", "SubmitResult",
    "TrainResult", "UserError", "cancel", "diagnose", "evaluate", "export", "fork_settings",
    "load_settings", "logs", "plan", "plan_serving", "plan_table", "planned_settings", "prepare",
    "preview", "preview_rl", "probe", "profile", "profile_model", "profile_step", "rl",
    "save_settings", "serve", "status", "submit", "submit_prepare", "train",
]  # fmt: skip
