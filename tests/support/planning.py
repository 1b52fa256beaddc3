"""Ask the planner about a model of the catalogue."""

from paceline import api
from paceline.planner.catalogue.clusters import load_cluster
from paceline.planner.catalogue.models import find_spec
from paceline.planner.cost.cost_model import CostModel
from paceline.planner.workload import Examples, paceline_workload


def asking(model="llama3-8b", cluster="8xh100", **values):
    """Keywords are settings with `__` for the dot."""
    given = {"model.name": str(model), "parallel.cluster": cluster and str(cluster)}
    return api.load_settings(None, given | {k.replace("__", "."): v for k, v in values.items()})


def costs(model="llama3-8b", cluster="8xh100", batch=64, length=4096, **values):
    settings = asking(model, cluster, **{"training__precision": "bf16"} | values)
    shape = find_spec(settings.model)[1]
    workload = paceline_workload(settings, shape, Examples.uniform(batch, length))
    return CostModel(workload, load_cluster(cluster))
