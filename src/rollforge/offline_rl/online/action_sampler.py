"""Samples a round's actions. With a few rows per call, PyTorch's overhead per operator exceeds the MLP's time."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces

from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.models.batch_policy import BatchPolicy
from rollforge.offline_rl.models.distributions import LOG_STD_RANGE
from rollforge.offline_rl.models.encoders import Encoder
from rollforge.offline_rl.models.networks import GaussianActor

type ActionSampler = Callable[[list[Array], Array, Array], tuple[Array, Array]]


def create_action_sampler(policy: BatchPolicy) -> ActionSampler:
    """Return a function that equals `policy.explore_on_leaves` up to rounding, until the policy's weights change.

    For a Gaussian policy on the CPU between two float vectors, it runs only the MLP in PyTorch, and the rest in NumPy.
    """
    actor = policy.actor
    are_vectors = all(
        isinstance(space, spaces.Box) and len(space.shape) == 1 and np.issubdtype(space.dtype, np.floating)
        for space in (policy.observation_space, policy.action_space)
    )
    if not (are_vectors and isinstance(actor, GaussianActor) and isinstance(actor.encoder, Encoder)):
        return policy.explore_on_leaves
    (scaler,) = policy.observations.leaves
    mean, deviation = scaler.mean.numpy(), scaler.deviation.numpy()
    action_deviation = actor.log_std.detach().clamp(*LOG_STD_RANGE).exp().numpy()
    # `convert_outputs` is an affine map followed by a clamp, which is saturated at -1 and 1.
    ones = torch.ones(policy.actions.size)
    low, high = policy.convert_outputs(torch.stack([-ones, ones])).numpy()
    center, upper = policy.convert_outputs(torch.stack([0 * ones, ones]), clipped=False).numpy()
    slope = upper - center

    def sample_actions(leaves: list[Array], noise: Array, _: Array) -> tuple[Array, Array]:
        features = torch.from_numpy((leaves[0].astype(np.float32) - mean) / deviation)
        samples = actor.mlp.compute_activations(features)[-1].numpy()[0] + action_deviation * noise.astype(np.float32)
        return np.minimum(np.maximum(center + slope * samples, low), high), samples

    return sample_actions
