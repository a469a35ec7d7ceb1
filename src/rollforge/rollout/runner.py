"""The episode loop, shared by training, evaluation, scoring and checks. docs/failures.md describes its failures."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rollforge.envs.base import Environment, EnvSession
from rollforge.errors import EpisodeError, RewardError
from rollforge.rollout.policy import Policy, PolicyRequest, find_prefill_index
from rollforge.rollout.replay import History, ReplayDivergedError, get_replayed_turn
from rollforge.types import Episode, Message, Score, Task, TokenSequence, Turn
from rollforge.utils.call_table import enter_episode


@dataclass(frozen=True)
class EpisodeRunner:
    """Runs episodes of up to `max_turns` turns in `environments`, and retries a failed one up to `retries` times."""

    environments: Mapping[str, Environment]
    max_turns: int
    retries: int
    turn_barrier: bool | None = True  # None selects the barrier for the environments without slow tools

    def uses_turn_barrier(self, env: str) -> bool:
        """Return whether, in a synchronous batch, the episodes of `env` wait for each other before each turn."""
        return not self.environments[env].has_slow_tools if self.turn_barrier is None else self.turn_barrier

    def has_group_reward(self, env: str) -> bool:
        """Return whether the reward of `env` scores all episodes of a group in one call, through `score_group`."""
        return env in self.environments and self.environments[env].scores_groups

    async def run_episode(
        self,
        policy: Policy,
        task: Task,
        seed: int,
        *,
        step: int = 0,
        group: int = 0,
        sample: int = 0,
        score: bool = True,
    ) -> Episode:
        """Run one episode and return it. With `score=False`, a successful episode has neither a reward nor an error.

        A retry opens a new session, but reuses the sampled turns while the messages stay the same. After a reward
        error, a retry that leads to different messages is discarded, and the error is kept.
        """
        history: History = []
        replayed: History = []
        errored_episode: Episode | None = None
        for retry_count in range(self.retries + 1):
            episode = Episode(
                task.id, step=step, group=group, sample=sample, messages=[], env=task.env, retries=retry_count
            )
            try:
                if result := await self._run_attempt(
                    policy, task, seed, episode, history=history, replayed=replayed, score=score
                ):
                    set_result(episode, result)
                break
            except ReplayDivergedError:
                assert errored_episode
                episode = replace(errored_episode, retries=retry_count)
                history = list(replayed)
            except EpisodeError as error:
                set_result(episode, error)
                if episode.reward_error is not None:
                    errored_episode = episode
                    replayed = history[: episode.turns]
                if not error.retry:
                    break
        _record_turns(episode, [turn for _, turn in history[: episode.turns]])
        return episode

    async def _run_attempt(
        self, policy: Policy, task: Task, seed: int, episode: Episode, history: History, replayed: History, score: bool
    ) -> Score | None:
        """Run one attempt in a new session, updating `episode` and `history` in place. Return its score."""
        environment = self.environments[task.env]
        messages = episode.messages = list(task.messages)
        episode.stop_reason = "turns"
        completion = ""
        prefill_index = find_prefill_index(task.messages)
        if environment.has_agent and prefill_index is not None:
            raise EpisodeError(
                "The prompt ends with a prefilled assistant message, which an agent cannot continue.", retry=False
            )
        enter_episode(task.id, episode.step, episode.group, episode.sample, seed)
        async with environment.open_session(task) as session:
            if environment.has_agent:
                from rollforge.rollout.agent_runner import AgentEpisode

                return await AgentEpisode(
                    policy=policy,
                    seed=seed,
                    max_turns=self.max_turns,
                    episode=episode,
                    history=history,
                    replayed=replayed,
                ).run_episode(session)
            episode.tools = session.tools or []
            if prefill_index is None:
                messages += session.opening_messages
            else:
                messages[prefill_index:prefill_index] = session.opening_messages
                prefill_index += len(session.opening_messages)
            while episode.turns < min(self.max_turns, environment.max_turns or self.max_turns):
                get_replayed_turn(replayed, episode.turns, messages)  # raises if this retry has diverged
                if episode.turns == len(history) or history[episode.turns][0] != messages:
                    del history[episode.turns :]
                    request_messages = list(messages)
                    request = PolicyRequest(
                        messages=request_messages,
                        tools=task.tools if session.tools is None else session.tools,
                        seed=seed,
                        previous_turns=[turn for _, turn in history],
                        may_continue=environment.is_interactive,
                        prefill_index=prefill_index,
                    )
                    turn = await policy.generate_turn(request)
                    if turn is None:
                        episode.stop_reason = "length"
                        break
                    history.append((request_messages, turn))
                turn = history[episode.turns][1]
                episode.turns += 1
                completion = turn.message["content"]
                messages.append(turn.message)
                # The tool calls of a truncated completion are not run.
                should_continue = environment.is_interactive and turn.stop_reason == "stop"
                responses = await run_environment_turn(session, turn.message) if should_continue else []
                if not responses:
                    episode.stop_reason = turn.stop_reason
                    break
                messages += responses
            return await session.compute_score(completion, messages) if score else None


def set_result(episode: Episode, result: Score | EpisodeError) -> None:
    """Record `result`, which is a score, a reward error or a failure, on `episode`.

    A reward error sets the reward to 0, which `apply_reward_floor` may lower.
    """
    # Before the model's first turn, no error can depend on what it wrote.
    is_reward_error = isinstance(result, RewardError) and episode.turns > 0
    is_failure = isinstance(result, EpisodeError) and not is_reward_error
    score = result if isinstance(result, Score) else Score(0.0, parsed=is_failure)
    episode.error = str(result) if is_failure else None
    episode.reward_error = str(result) if is_reward_error else None
    episode.reward = None if is_failure else score.reward
    episode.rewards = score.rewards
    episode.answer = score.answer
    episode.parsed = score.parsed


async def run_environment_turn(session: EnvSession, message: Message) -> list[Message]:
    """Return the environment's response to an assistant message: tool results, a user message, or [] if it is done."""
    if cause := message.get("malformed_call"):
        return [{"role": "user", "content": f"Error: the tool call could not be read: {cause}"}]
    return await session.handle_turn(message)


def _record_turns(episode: Episode, turns: list[Turn]) -> None:
    """Set the episode's token counts, fork count, token sequences and turn order from `turns`."""
    # Maps the index of a sequence's last turn to the sequence and the indices of all its turns.
    sequences: dict[int, tuple[TokenSequence, list[int]]] = {}
    for index, turn in enumerate(turns):
        episode.prompt_tokens += turn.prompt_tokens
        episode.sampled_tokens += turn.sampled_tokens
        episode.forks += turn.forked
        parent_index = index - 1 if turn.parent_turn_index is None else turn.parent_turn_index
        extended = None if turn.forked else sequences.pop(parent_index, None)
        if turn.sequence:
            sequences[index] = turn.sequence, [*(extended[1] if extended else ()), index]
    episode.sequences = [sequence for sequence, _ in sequences.values()]
    order = [index for _, turn_indices in sequences.values() for index in turn_indices]
    episode.turn_order = [] if order == sorted(order) else order
