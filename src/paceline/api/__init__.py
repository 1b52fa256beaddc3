"""Paceline's public Python API, with `api.kernels`. Every other module is private.

from paceline import api

settings = api.load_settings("run.toml", {"optimizer.lr": 1e-4})
result = api.train(settings)

Importing this is quick: each name loads what it needs, such as torch, when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.api.diagnosing import diagnose
    from paceline.api.evaluating import evaluate
    from paceline.api.exporting import ExportResult, export
    from paceline.api.forking import fork_settings
    from paceline.api.measuring import probe, profile, profile_model
    from paceline.api.planning import plan, plan_serving, plan_table, planned_settings
    from paceline.api.preparing import PrepareResult, prepare
    from paceline.api.rehearsing import profile_step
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
    from paceline.spec.run.preview import Passage, Preview, RewardCheck
    from paceline.spec.run.result import TrainResult
    from paceline.spec.settings.run_file import load_settings, save_settings
    from paceline.spec.settings.sections import RunSettings
    from paceline.submit.jobs import JobStatus
else:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"paceline.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


_HOMES = {
    "api.diagnosing": "diagnose",
    "api.evaluating": "evaluate",
    "api.exporting": "ExportResult export",
    "api.forking": "fork_settings",
    "api.measuring": "probe profile profile_model",
    "api.rehearsing": "profile_step",
    "api.planning": "plan plan_serving plan_table planned_settings",
    "api.preparing": "PrepareResult prepare",
    "api.serving": "serve",
    "api.submitting": "SubmitResult cancel logs status submit submit_prepare",
    "api.training": "preview preview_rl rl train",
    "checkpoint.checkpointer": "Checkpointer Saved",
    "diagnose.findings": "Diagnosis Finding",
    "evaluation.worker": "EvalResult",
    "health.detector": "Detector Slowdown",
    "inference.completion": "Completion",
    "inference.engine": "Engine",
    "inference.options": "EngineSettings Sampling",
    "rehearsal.records": "OperatorProfile StepProfile",
    "measure.records": "ModuleProfile Profile",
    "planner.plans": "Plan PlanReport",
    "planner.serving": "ServingPlan ServingReport",
    "planner.table": "RowPrediction",
    "rl.environments": "Environment",
    "spec.cluster.devices": "Cluster",
    "spec.errors": "CheckpointError RunError Stopped UserError",
    "spec.run.preview": "Passage Preview RewardCheck",
    "spec.settings.run_file": "load_settings save_settings",
    "spec.run.result": "TrainResult",
    "spec.settings.sections": "RunSettings",
    "submit.jobs": "JobStatus",
}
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
