"""PPO (Schulman et al. 2017) with GAE and a separate critic model.

The critic predicts a value V before each sampled token. Its target is T = A + V, with A taken before whitening.

value loss = mean over tokens of max((V - T)^2, (clip(V, V_old +- value_clip) - T)^2) / 2
"""

from torch import Tensor

from rollforge.algorithms.losses import compute_clipped_value_loss
from rollforge.algorithms.reinforce_pp import ReinforcePlusPlus
from rollforge.algorithms.token_batch import PolicyBatch
from rollforge.config.train import TrainSettings
from rollforge.learner.objective import Phase
from rollforge.models.factory import load_critic
from rollforge.models.head import SCALAR_REDUCER
from rollforge.models.language_model import LanguageModel
from rollforge.types import Metrics


class Ppo(ReinforcePlusPlus):
    """The PPO objective. Each update trains both the policy and the critic."""

    def __init__(self, model: LanguageModel, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        self.critic = self.trained_models["critic"] = load_critic(model, settings)
        self.phases.insert(0, Phase(self.critic.network, self.backpropagate_value_loss, settings.critic_lr))

    def compute_token_advantages(self, batch: PolicyBatch) -> Tensor:
        """Return the GAE advantages, [trained_tokens], and store the values and targets in `batch.critic`."""
        values = self.score_tokens(self.critic, batch.local_batch.sequences, reducer=SCALAR_REDUCER)
        advantages = self.estimate_advantages(batch, values, self.settings.gae_lambda)
        batch.critic = values, advantages + values
        return advantages

    def backpropagate_value_loss(self, batch: PolicyBatch) -> Metrics:
        """Accumulate the gradient of this rank's part of the value loss, and return its part of the metrics."""
        old_values, targets = batch.critic
        token_count = max(1, batch.local_batch.trained_tokens)

        def compute_loss(values: Tensor, token_indices: Tensor | slice) -> Tensor:
            losses = compute_clipped_value_loss(
                values, old_values[token_indices], targets[token_indices], self.settings.value_clip
            )
            return losses.sum() / token_count

        values = self.score_tokens(self.critic, batch.local_batch.sequences, reducer=SCALAR_REDUCER, loss=compute_loss)
        return {"value_loss": float(compute_loss(values, slice(None))), "value": float(values.sum()) / token_count}
