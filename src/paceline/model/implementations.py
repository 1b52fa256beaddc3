"""The class that implements a model's spec."""

from paceline.model.causal_lm import CausalLM
from paceline.model.decoder import Decoder
from paceline.model.hf.model import TransformersModel
from paceline.spec.model.model import ModelSpec


def model_class(spec: ModelSpec) -> type[CausalLM]:
    return Decoder if spec.is_native else TransformersModel
