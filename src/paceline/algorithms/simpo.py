"""SimPO (Meng et al., arXiv 2405.14734), which needs no reference model.

A reply's reward is its mean log-probability, and the chosen reply must win by a margin.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from paceline.algorithms.preference import Pairs, PreferenceAlgorithm
from paceline.spec.settings.sections import RunSettings


class Simpo(PreferenceAlgorithm):
    @staticmethod
    def rewards(pairs: Pairs, settings: RunSettings) -> Tensor:
        return settings.simpo.beta * pairs.log_probs / pairs.lengths

    @staticmethod
    def pair_loss(margins: Tensor, settings: RunSettings) -> Tensor:
        return -logsigmoid(margins - settings.simpo.gamma)
