"""Paceline's public Python API. Every other module is private, and may change in any release.

from paceline import api

settings = api.load_settings("run.toml", {"optimizer.lr": 1e-4})
result = api.train(settings)

Importing this is quick: each function loads what it needs, such as torch, when it is called.
"""

from paceline.api.measuring import probe, profile, profile_model
from paceline.api.planning import plan, plan_serving, plan_table, planned_settings
from paceline.api.training import preview, train
from paceline.measure.records import ModuleProfile, Profile
from paceline.planner.plans import Plan, PlanReport
from paceline.planner.serving import ServingPlan, ServingReport
from paceline.planner.table import RowPrediction
from paceline.spec.cluster import Cluster
from paceline.spec.errors import RunError, UserError
from paceline.spec.preview import Passage, Preview
from paceline.spec.run_file import load_settings, save_settings
from paceline.spec.run_folder import TrainResult
from paceline.spec.settings import RunSettings

__all__ = [
    "Cluster",
    "ModuleProfile",
    "Passage",
    "Plan",
    "PlanReport",
    "Preview",
    "Profile",
    "RowPrediction",
    "RunError",
    "RunSettings",
    "ServingPlan",
    "ServingReport",
    "TrainResult",
    "UserError",
    "load_settings",
    "plan",
    "plan_serving",
    "plan_table",
    "planned_settings",
    "preview",
    "probe",
    "profile",
    "profile_model",
    "save_settings",
    "train",
]
