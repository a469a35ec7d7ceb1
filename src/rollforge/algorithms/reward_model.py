"""Reward model training with the Bradley-Terry loss (Bradley and Terry 1952).

loss = mean over pairs of -log sigmoid(chosen - rejected) + centring * (chosen + rejected)^2
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from rollforge.algorithms.preference import PreferenceObjective
from rollforge.models.head import SCALAR_REDUCER


class BradleyTerry(PreferenceObjective):
    """Trains a scalar head that scores a conversation at its last token."""

    reducer = SCALAR_REDUCER

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return the loss, [pairs], from the scalar head's `chosen` and `rejected` scores, both [pairs]."""
        return -logsigmoid(chosen - rejected) + self.settings.centring * (chosen + rejected).square()
