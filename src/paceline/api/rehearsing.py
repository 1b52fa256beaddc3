"""Profile a training step for a GPU that is not present, on fake tensors."""

from paceline.api.planning import PlanInputs
from paceline.planner.run_plan import RunPlan
from paceline.rehearsal.records import StepProfile
from paceline.spec.errors import UserError
from paceline.spec.settings.consistency import require_consistent
from paceline.spec.settings.run_file import override
from paceline.spec.settings.sections import DEFAULT_BATCH_SIZE, RunSettings


def profile_step(settings: RunSettings, *, rank: int = 0) -> StepProfile:
    """Rehearse one rank's first step on the GPUs of `parallel.cluster`, as it would be planned.

    It runs on fake tensors, so it needs no GPU and no weights. Without data, every row is full and
    every token is a target.
    """
    if settings.parallel.cluster is None:
        raise UserError("Name the GPUs to rehearse for, as in --cluster 1xh100.")
    if settings.training.is_rl or settings.training.compile:
        which = "training.compile" if settings.training.compile else "paceline rl"
        raise UserError(f"profile rehearses the eager step of `paceline train`, and not {which}.")
    size = settings.training.batch_size or DEFAULT_BATCH_SIZE
    question = PlanInputs(override(settings, {"training.batch_size": size}), needs_data=True)
    spec, gpu, devices = question.spec, question.cluster.device, question.devices or 1
    if gpu.kind != "gpu":
        raise UserError(f"{gpu.name} is not a GPU. Without --cluster, profile times this machine.")
    if not spec.is_native:
        raise UserError(
            f"Paceline's decoder does not implement {settings.model.name}, and a model on "
            "transformers' modules cannot be rehearsed."
        )
    if not 0 <= rank < devices:
        raise UserError(f"--rank must be from 0 to {devices - 1:,}.")
    require_consistent(question.settings, spec)
    plan = RunPlan.best([question.costs(devices)], devices, question.settings)
    planned = plan.prediction.settings | {"data.seq_len": question.seq_len}
    settings = override(question.settings, planned)

    from paceline.rehearsal.step import full_examples, rehearse_step, require_few_passes

    require_few_passes(settings, spec, plan.prediction)
    examples = question.data.step(1) if question.data else full_examples(settings, size)
    return rehearse_step(settings, plan, examples, rank)
