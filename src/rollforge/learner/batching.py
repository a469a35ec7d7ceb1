"""Partitions a step's samples across ranks by token count. A group stays on one rank, because it shares a prompt."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from rollforge.types import Episode, Row, TokenSequence, TrainingExample
from rollforge.utils.tokens import count_distinct_tokens

# A group that trains on the rank that sampled it reuses the activation cache, which justifies a small imbalance.
_MAX_LOAD_IMBALANCE_RATIO = 1.08


@dataclass(frozen=True, slots=True)
class TrainingSample:
    """The learner's input for one episode or one dataset conversation. It has token ids, and no messages."""

    group: int  # shared by the completions of one task, or by the two sides of a preference pair
    sequences: list[TokenSequence]
    advantage: float = 0.0
    reward: float | None = None  # None for a dataset conversation
    reference_logprob: float = 0.0  # for DPO: the reference model's log-prob, summed over the trained tokens
    token_advantages: Sequence[float] | None = None  # one per trained token, which replace `advantage`
    row: Row | None = None  # the task's fields, for a custom loss

    @classmethod
    def from_episode(cls, episode: Episode) -> "TrainingSample":
        """Return the sample of `episode`, with an advantage of 0 if none is assigned."""
        return cls(episode.group, episode.sequences, advantage=episode.advantage or 0.0, reward=episode.reward)

    def count_trained_tokens(self) -> int:
        """Return the number of tokens in the loss mask."""
        return sum(sum(sequence.trained) for sequence in self.sequences)


@dataclass(frozen=True)
class LocalBatch:
    """One rank's part of a minibatch, with the global counts by which its loss and metrics are divided."""

    episodes: list[TrainingSample]  # this rank's samples that need a forward and backward pass
    rows: int  # this rank's sample count, including those that need no pass
    trained_tokens: int  # over the counted samples of all ranks
    forward_tokens: int  # the trained tokens of the samples that need a pass, over all ranks
    global_rows: int = 0  # the sum of `rows` over all ranks
    is_reused: bool = False  # whether an episode was collected for an earlier step

    @property
    def sequences(self) -> list[TokenSequence]:
        """The token sequences of all `episodes`, in order."""
        return [sequence for sample in self.episodes for sequence in sample.sequences]


type Minibatches = list[list[LocalBatch]]  # indexed by [minibatch][rank]


def partition_samples(
    counted_samples: Sequence[TrainingSample], forward_samples: Sequence[TrainingSample], world_size: int
) -> list[LocalBatch]:
    """Return one `LocalBatch` per rank.

    `counted_samples` enter the loss's denominator, and `forward_samples` need a forward and backward pass. Groups
    are assigned round-robin, as for sampling, unless greedy balancing by token count is substantially faster.
    """
    token_ids_by_group = defaultdict[int, list[list[int]]](list)
    for sample in forward_samples:
        token_ids_by_group[sample.group] += [sequence.token_ids for sequence in sample.sequences]
    group_tokens = {group: count_distinct_tokens(token_ids) for group, token_ids in token_ids_by_group.items()}
    round_robin_ranks = {sample.group: sample.group % world_size for sample in counted_samples}
    balanced_ranks = dict(round_robin_ranks)
    balanced_loads = [0] * world_size
    for group in sorted(group_tokens, key=lambda group: -group_tokens[group]):
        balanced_ranks[group] = balanced_loads.index(min(balanced_loads))
        balanced_loads[balanced_ranks[group]] += group_tokens[group]
    max_round_robin_load = max(
        sum(token_count for group, token_count in group_tokens.items() if round_robin_ranks[group] == rank)
        for rank in range(world_size)
    )
    is_balanced = max_round_robin_load <= _MAX_LOAD_IMBALANCE_RATIO * max(balanced_loads)
    group_ranks = round_robin_ranks if is_balanced else balanced_ranks
    trained_tokens = sum(sample.count_trained_tokens() for sample in counted_samples)
    forward_tokens = sum(sample.count_trained_tokens() for sample in forward_samples)
    return [
        LocalBatch(
            episodes=[sample for sample in forward_samples if group_ranks[sample.group] == rank],
            rows=sum(group_ranks[sample.group] == rank for sample in counted_samples),
            trained_tokens=trained_tokens,
            forward_tokens=forward_tokens,
            global_rows=len(counted_samples),
        )
        for rank in range(world_size)
    ]


def partition_examples(examples: Sequence[TrainingExample], world_size: int) -> list[LocalBatch]:
    """Convert examples to samples, and return one `LocalBatch` per rank. A preference pair counts as one row."""
    samples_by_example = [
        [
            TrainingSample(group, side, advantage=example.advantage, reference_logprob=reference)
            for side, reference in zip(example.sides, example.reference_logprobs, strict=True)
        ]
        for group, example in enumerate(examples)
    ]
    counted_samples = [samples[0] for samples in samples_by_example]
    return partition_samples(counted_samples, list(chain.from_iterable(samples_by_example)), world_size)


def partition_episodes(
    counted_episodes: Sequence[Episode], forward_episodes: Sequence[Episode], world_size: int
) -> list[LocalBatch]:
    """Convert episodes to samples, and return one `LocalBatch` per rank as `partition_samples` does."""
    counted_samples = [TrainingSample.from_episode(episode) for episode in counted_episodes]
    forward_samples = [TrainingSample.from_episode(episode) for episode in forward_episodes]
    return partition_samples(counted_samples, forward_samples, world_size)
