"""Refuse settings that are valid one by one, but together would be ignored or make no sense."""

from paceline.spec.architecture import Architecture
from paceline.spec.errors import UserError, require_extra
from paceline.spec.settings import LoraSettings, RunSettings


def require_consistent(settings: RunSettings, shape: Architecture) -> None:
    lora = settings.lora
    if settings.training.precision == "fp8":
        raise UserError("--precision fp8 can be planned, but not trained. Use bf16.")
    if settings.training.recompute not in ("auto", "none"):
        raise UserError("--recompute can be planned, but not trained. Use none.")
    if lora.rank and settings.model.from_scratch:
        raise UserError("--lora-rank would freeze the random weights of --from-scratch. Drop one.")
    if not lora.rank and lora != LoraSettings():
        raise UserError("The lora settings have no effect without --lora-rank.")
    if refused := [name for name in lora.targets if name not in shape.adaptable]:
        raise UserError(
            f"lora.targets names {refused[0]}, but in a model with experts only "
            f"{', '.join(shape.adaptable)} take adapters."
        )
    if settings.training.balance_weight is not None and shape.experts is None:
        raise UserError("training.balance_weight needs a model with experts.")
    if settings.training.eval_every and not (settings.data.eval or settings.data.holdout):
        raise UserError("training.eval_every needs --eval-data or data.holdout.")
    parallel, saving = settings.parallel, settings.checkpoint
    if parallel.node_range[1] > 1 and not parallel.rendezvous:
        raise UserError("--nodes needs --rendezvous HOST, the node at which they meet.")
    if parallel.rendezvous and not parallel.nodes:
        raise UserError("--rendezvous needs --nodes, as in --nodes 2:4.")
    if saving.every == 0 and (saving.keep_every or saving.fast_dir):
        raise UserError("--save-every 0 saves nothing, so drop checkpoint.keep_every and fast_dir.")
    if "://" in settings.output.dir + (saving.fast_dir or ""):
        raise UserError(
            "--out and checkpoint.fast_dir are folders. Only checkpoint.dir takes a URL."
        )
    if settings.output.tensorboard:
        require_extra("tensorboard", "output.tensorboard")
    if settings.output.wandb_project:
        require_extra("wandb", "output.wandb_project")
