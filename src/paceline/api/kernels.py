"""Fused kernels for any PyTorch model. Unlike the rest of the API, importing this loads torch.

from paceline.api import kernels

model = kernels.fuse_loss(AutoModelForCausalLM.from_pretrained(name))
"""

from paceline.kernels.functional import add_rms_norm, geglu, rms_norm, rope, swiglu
from paceline.kernels.functional_loss import cross_entropy, linear_cross_entropy, linear_log_probs
from paceline.model.hf.fused_loss import fuse_loss

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "fuse_loss",
    "geglu",
    "linear_cross_entropy",
    "linear_log_probs",
    "rms_norm",
    "rope",
    "swiglu",
]
