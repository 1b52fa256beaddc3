"""Rotary position settings from a `config.json`, and the frequencies that they give."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.spec.errors import Unsupported, UserError, suggest

TRAINED_LENGTH = "original_max_position_embeddings"
_YARN_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")

# For each kind of scaling, the parameters that it needs and those that it may have.
_PARAMETERS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": ((), ("factor", "truncate", "finetuned", *_YARN_OPTIONS)),
    "longrope": (("short_factor", "long_factor"), ("factor", "attention_factor")),
    "proportional": ((), ("factor", "partial_rotary_factor")),
}
_ALWAYS_ALLOWED = (TRAINED_LENGTH, "mrope_section", "mrope_interleaved")  # those two place images


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, with the scalings and parameter names of transformers."""

    kind: str
    theta: float
    head_dim: int
    rotary_dim: int
    """How many of a head's channels are rotated."""
    max_positions: int
    scaling: Mapping[str, Any]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_dim: int) -> "Rope":
        """Read either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        scaling = {key: value for key, value in given.items() if value is not None}
        kind = scaling.pop("rope_type", scaling.pop("type", "default"))
        theta = float(scaling.pop("rope_theta", config["rope_theta"]))
        share = scaling.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        if kind == "proportional":  # all channels are paired, and only the first pairs turn
            scaling["partial_rotary_factor"], share = share, 1
        if not 0 < (rotary_dim := int(head_dim * share)) <= head_dim or rotary_dim % 2:
            raise UserError(f"partial_rotary_factor = {share} must leave pairs of channels.")
        if kind not in _PARAMETERS:
            raise Unsupported(f"RoPE scaling {kind!r} is unknown. {suggest(kind, _PARAMETERS)}")
        required, optional = _PARAMETERS[kind]
        if missing := [key for key in required if key not in scaling]:
            raise UserError(f"RoPE scaling {kind!r} needs {', '.join(missing)}.")
        if unknown := sorted(scaling.keys() - {*required, *optional, *_ALWAYS_ALLOWED}):
            raise Unsupported(f"RoPE scaling {kind!r} does not support {', '.join(unknown)}.")
        for key in ("factor", "low_freq_factor", "high_freq_factor", TRAINED_LENGTH):
            if not isinstance(value := scaling.get(key, 1), int | float) or value <= 0:
                raise UserError(f"RoPE scaling needs a {key} above 0, and has {value!r}.")
        if any(len(scaling[key]) != rotary_dim // 2 for key in required if kind == "longrope"):
            raise UserError(f"RoPE scaling {kind!r} needs {rotary_dim // 2} factors of each kind.")
        if theta <= 1:
            raise UserError(f"rope_theta must be above 1, and is {theta}.")
        if kind != "default" and TRAINED_LENGTH in config:
            scaling[TRAINED_LENGTH] = config[TRAINED_LENGTH]
        return cls(kind, theta, head_dim, rotary_dim, config["max_position_embeddings"], scaling)

    def to_config(self) -> dict[str, Any]:
        """Both spellings, since transformers 4 takes theta 10000 when it sees only the newer."""
        scaling = {"rope_type": self.kind, **self.scaling}
        return self.partial_factor | {
            "rope_theta": self.theta,
            "rope_scaling": None if self.kind == "default" else scaling,
            "rope_parameters": {**scaling, **self.partial_factor, "rope_theta": self.theta},
        }

    @property
    def partial_factor(self) -> dict[str, float]:
        """The config's key for partial RoPE, or nothing if every channel is rotated."""
        share = self.rotary_dim / self.head_dim
        return {"partial_rotary_factor": share} if share < 1 else {}

    @property
    def depends_on_length(self) -> bool:
        return self.kind in ("dynamic", "longrope")

    @property
    def steady_positions(self) -> int:
        """The longest context whose frequencies do not change as it grows, so keys can be kept."""
        return int(self._trained) if self.kind == "longrope" else self.max_positions

    def frequencies(self, length: int) -> list[float]:
        """Radians a position for each pair of channels, in a document of `length` tokens."""
        theta = self.theta
        if self.kind == "dynamic":
            stretch = 1 + self._factor * (max(length / self.max_positions, 1) - 1)
            theta *= stretch ** (self.rotary_dim / (self.rotary_dim - 2))
        plain = [theta ** (-channel / self.rotary_dim) for channel in range(0, self.rotary_dim, 2)]
        if self.kind == "longrope":
            factors = self.scaling["long_factor" if length > self._trained else "short_factor"]
            return [each / factor for each, factor in zip(plain, factors, strict=True)]
        if self.kind == "proportional":
            turning = int(self.scaling["partial_rotary_factor"] * self.head_dim // 2)
            return [each / self._factor * (pair < turning) for pair, each in enumerate(plain)]
        shares = [self._slowed_share(pair, each) for pair, each in enumerate(plain)]
        return [f * (1 - s + s / self._factor) for f, s in zip(plain, shares, strict=True)]

    @property
    def amplitude(self) -> float:
        """What YaRN and LongRoPE multiply queries and keys by, to sharpen attention."""
        if "attention_factor" in self.scaling:
            return float(self.scaling["attention_factor"])
        growth = math.log(max(self._factor, 1))
        if self.kind == "longrope":
            return math.sqrt(1 + growth / math.log(self._trained))
        if self.kind == "yarn":
            over, under = self.scaling.get("mscale"), self.scaling.get("mscale_all_dim")
            over, under = (over, under) if over and under else (1, 0)
            return float((1 + 0.1 * over * growth) / (1 + 0.1 * under * growth))
        return 1.0

    @property
    def latent_sharpening(self) -> float:
        """What latent attention multiplies its softmax scale by, for all of its channels."""
        strength: float = self.scaling.get("mscale_all_dim", 0)
        return (1 + 0.1 * strength * math.log(max(self._factor, 1))) ** 2

    @property
    def _trained(self) -> int:
        return int(self.scaling.get(TRAINED_LENGTH, self.max_positions))

    @property
    def _factor(self) -> float:
        return float(self.scaling.get("factor", self.max_positions / self._trained))

    def _slowed_share(self, pair: int, frequency: float) -> float:
        """How far a pair moves from its own frequency (0) to that divided by the factor (1)."""
        if self.kind == "llama3":
            turns = self._trained * frequency / math.tau
            low, high = self.scaling["low_freq_factor"], self.scaling["high_freq_factor"]
            return 1 - _ramp(turns, low, high)
        if self.kind == "yarn":  # arXiv 2309.00071, section 3.2
            first = self._pair_that_turns(self.scaling.get("beta_fast") or 32)
            last = self._pair_that_turns(self.scaling.get("beta_slow") or 1)
            if self.scaling.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            return _ramp(pair, max(first, 0), min(last, self.rotary_dim - 1))
        return 1.0 if self.kind == "linear" else 0.0

    def _pair_that_turns(self, turns: float) -> float:
        """The pair, as a real number, that makes so many turns over the trained length."""
        return self.rotary_dim / 2 * math.log(self._trained / (turns * math.tau), self.theta)


def _ramp(x: float, start: float, end: float) -> float:
    return min(max((x - start) / (end - start or 1e-3), 0.0), 1.0)
