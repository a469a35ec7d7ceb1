"""Behavior cloning (Pomerleau 1988, ALVINN: An Autonomous Land Vehicle in a Neural Network).

loss = -E[log pi(a|s)]
"""

from functools import partial

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.offline_rl.algorithms.base import ControlObjective, backpropagate_cloning_loss, make_closed_form_phase
from rollforge.offline_rl.models.networks import NetworkConfig


class Bc(ControlObjective):
    """Maximizes the log-likelihood of the logged actions. Rewards are not used."""

    lookahead = 0

    def __init__(self, config: NetworkConfig, settings: ControlTrainSettings) -> None:
        self.actor = config.build_actor()
        super().__init__(
            self.actor,
            [make_closed_form_phase(self.actor, partial(backpropagate_cloning_loss, self.actor), settings.lr)],
        )
