"""Replace the LM head and loss of a transformers model with the fused linear cross-entropy."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from paceline.kernels.functional_loss import IGNORED, linear_cross_entropy
from paceline.kernels.logits import LogitTransform
from paceline.spec.errors import UserError

M = TypeVar("M", bound=nn.Module)

_PROBE_TOKENS = 4


def fuse_loss(model: M) -> M:
    """Patch a transformers causal LM to compute its loss without materializing the logits.

    With `labels`, it then returns the same loss and no logits. Without them, it is unchanged.
    """
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if getattr(inner.forward, "has_fused_loss", False):
        return model
    shaping, plain = find_logit_transform(inner, checks_loss=True), inner.forward
    own = vars(inner).get("forward")  # such as accelerate's, which is bound already
    names = list(inspect.signature(plain).parameters)

    @wraps(type(inner).forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = own or MethodType(type(self).forward, self)
        positional = dict(zip(names, args, strict=False))
        if (positional | kwargs).get("labels") is None:
            return call(*args, **kwargs)
        return _with_fused_loss(self, call, shaping, positional | kwargs)

    forward.has_fused_loss = True  # type: ignore[attr-defined]
    inner.forward = MethodType(forward, inner)
    return model


def _with_fused_loss(
    model: Any, forward: Callable[..., Any], shaping: LogitTransform, kwargs: dict[str, Any]
) -> Any:
    labels, targets = kwargs.pop("labels"), kwargs.pop("shift_labels", None)
    ignored = kwargs.pop("ignore_index", IGNORED)
    targets = pad(labels[..., 1:], (0, 1), value=ignored) if targets is None else targets
    count, as_tuple = (
        kwargs.pop("num_items_in_batch", None),
        kwargs.pop("return_dict", None) is False,
    )
    head, losses = output_layer(model), []

    def compute_loss(hidden: Tensor) -> None:
        loss = linear_cross_entropy(
            *(hidden, head.weight, targets.to(hidden.device)),
            bias=head.bias,
            ignore_index=ignored,
            reduction="mean" if count is None else "sum",
            **shaping._asdict(),
        )
        losses.append(loss if count is None else loss / torch.as_tensor(count).to(loss.device))

    with intercept_head(head, compute_loss):
        output = forward(**kwargs | {"logits_to_keep": 0} if "logits_to_keep" in kwargs else kwargs)
    loss = losses[0] + _router_loss(model, output)
    output = type(output)(**dict(output) | {"loss": loss, "logits": None})
    return output.to_tuple() if as_tuple else output


def _router_loss(model: Any, output: Any) -> Tensor | float:
    loss = getattr(output, "aux_loss", None)
    return 0.0 if loss is None else model.config.get_text_config().router_aux_loss_coef * loss


def output_layer(model: Any) -> nn.Linear:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    # A subclass, such as a quantized layer, may compute something else.
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        raise UserError(
            f"The fused loss needs a language model whose output layer is a plain nn.Linear, "
            f"and that of {type(model).__name__} is {type(head).__name__}."
        )
    return head


@contextmanager
def intercept_head(head: nn.Linear, hook: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Patch the LM head to call `hook` on its input. If that returns None, the logits are empty."""

    def forward(hidden: Tensor) -> Tensor:
        logits = hook(hidden)
        return hidden.new_empty(len(hidden), 0, head.out_features) if logits is None else logits

    own = vars(head).get("forward")
    vars(head)["forward"] = forward
    try:
        yield
    finally:
        vars(head).pop("forward")
        vars(head).update({"forward": own} if own else {})


@torch.no_grad()
def find_logit_transform(model: Any, checks_loss: bool = False) -> LogitTransform:
    """Find the model's logit scale and soft cap, by injecting known logits at its LM head."""
    head, name = output_layer(model), type(model).__name__
    if head.weight.is_meta:
        raise UserError(f"{name} has no weights yet. Load them, and then fuse its loss.")
    device = model.get_input_embeddings().weight.device
    tokens = torch.arange(_PROBE_TOKENS, device=device)[None]
    ramp = torch.linspace(-40, 40, _PROBE_TOKENS * head.out_features, device=device).sin() * 40
    ramp = ramp.view(1, _PROBE_TOKENS, -1)
    ramp[0, 0, 0], ramp[0, -1, -1] = 1e-3, 1e6  # for the slope at 0, and for a cap

    with _evaluating(model), intercept_head(head, lambda _: ramp.clone()):
        output = model(
            input_ids=tokens, use_cache=False, **{"labels": tokens} if checks_loss else {}
        )
    logits = output.logits.to(ramp)
    temperature = float(f"{1e-3 / (logits[0, 0, 0].item() or 1):.6g}")
    top = logits[0, -1, -1].item() * temperature
    shaping = LogitTransform(temperature, float(f"{top:.6g}") if top < 1e5 else 0.0)
    capped = (ramp / shaping.soft_cap).tanh() * shaping.soft_cap if shaping.soft_cap else ramp
    is_alike = logits.shape == ramp.shape and logits.allclose(capped / temperature, 1e-4, 1e-4)
    if is_alike and checks_loss:
        loss = cross_entropy(logits[0, :-1], tokens[0, 1:]) + _router_loss(model, output)
        is_alike = loss.allclose(output.loss.to(loss), 1e-4)
    if not is_alike:
        raise UserError(f"{name} makes its logits or its loss in a way that the fused loss cannot.")
    return shaping


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
