// A group's samples side by side, as messages or as tokens.

const MODES = { messages: "Messages", trained: "Trained tokens", logprob: "Log-probs" };
const MAX_SAMPLES = 256;
const INITIAL_TOKEN_COUNT = 1500;
const PROMPT_TOKENS_SHOWN = 6;
const DARKEST_LOGPROB = -6;
const OUTCOME_LABELS = { failed: "failed", reward_error: "reward error", cut: "cut", unparsed: "no answer" };

const renderBadges = (episode) =>
  episode.outcomes
    .filter((name) => name in OUTCOME_LABELS)
    .map((name) => createElement(`span.badge.${name}`, OUTCOME_LABELS[name]));

/** Returns the CSS class for the sign of `value`. */
function getSignClass(value) {
  if (value > 0) return "good";
  return value < 0 ? "bad" : "muted";
}

class GroupView {
  element = $("#group");
  progress = createElement("span.muted");

  /** `onFollow(episode)` and `onModeChange(mode, episode)` handle the buttons above the samples. */
  constructor(onFollow, onModeChange) {
    this.onFollow = onFollow;
    this.onModeChange = onModeChange;
    this.element.onmouseover = (event) => {
      const token = event.target.token;
      if (!token) return hideTooltip();
      const description = token.isTrained
        ? `${event.target.closest(".unused") ? "sampled" : "trained"}, log-prob ${formatNumber(token.logprob)}, probability ${formatNumber(Math.exp(token.logprob))}`
        : "not trained";
      showTooltip(
        event.clientX,
        event.clientY,
        createElement("b", `Token ${token.index}, id ${token.id}`),
        createElement("div", description),
      );
    };
    this.element.onmouseleave = hideTooltip;
  }

  /** Cancels any request, and shows `message` instead of a group. */
  clear(message) {
    this.signature = this.request = null;
    this.element.classList.remove("pending");
    setChildren(this.element, message && createElement("p.empty", message));
  }

  /**
   * Shows the group of `row`, unless it is already shown. `row` needs only the fields of an episode's key.
   * `location` has the run and the log. If a request fails, the next call repeats it.
   */
  async open({ location, groupSize, row, searchText, mode }) {
    const signature = JSON.stringify([location, getEpisodeKey(row), searchText, mode]);
    if (signature === this.signature) return;
    const request = {};
    Object.assign(this, { signature, request, mode, runName: location.run });
    const isCurrent = () => this.request === request;
    const query = { ...location, first_step: row.step, last_step: row.step, task: row.task_id, group: row.group };
    this.element.classList.add("pending");
    try {
      if (row.group == null) await this.loadTraceback(query, row, searchText, isCurrent);
      else await this.loadGroup({ ...query, tokens: mode !== "messages" }, groupSize, row, searchText, isCurrent);
    } catch (error) {
      if (isCurrent()) this.clear(`This episode could not be loaded. ${error.message}`);
    }
    if (isCurrent()) this.element.classList.remove("pending");
  }

  async loadGroup(query, groupSize, row, searchText, isCurrent) {
    const episodes = new Map();
    const hasRow = () => [...episodes.values()].some((episode) => episode.sample === row.sample);
    const loadSamples = async (parameters, isDone) => {
      if (!isCurrent() || isDone()) return;
      for await (const { items, cursor, searched } of iterateSearchSlices(
        "whole",
        { ...query, ...parameters, held: JSON.stringify([...episodes.keys()]) },
        isCurrent,
      )) {
        const previousCount = episodes.size;
        for (const episode of items) episodes.set(episode.place, episode);
        if (episodes.size > previousCount) this.renderGroup([...episodes.values()], row, searchText);
        if (isDone()) return;
        setChildren(this.progress, cursor != null && `Looking for more samples: ${Math.floor(100 * searched)}%`);
      }
    };
    const isFull = () => episodes.size === groupSize || episodes.size >= MAX_SAMPLES;
    // The samples are usually adjacent. The rest of the step, which may be the entire log, is searched for any others.
    if (row.place != null) await loadSamples({ near: row.place }, isFull);
    await loadSamples({}, isFull);
    const isTruncated = isFull() && episodes.size !== groupSize;
    if (isFull()) await loadSamples({ near: row.place, sample: row.sample }, hasRow);
    if (!isCurrent()) return;
    setChildren(this.progress, isTruncated && "Further samples are not shown.");
    if (!episodes.size)
      setChildren(this.element, createElement("p.empty", "This episode is damaged, or is not in the log."));
  }

  /** Shows the traceback of a failed control episode, which has no group. */
  async loadTraceback(query, row, searchText, isCurrent) {
    setChildren(this.element);
    if (row.error === "") return;
    for await (const { items } of iterateSearchSlices(
      "whole",
      { ...query, sample: row.sample, outcome: "failed", near: row.place },
      isCurrent,
    )) {
      if (items.length)
        return setChildren(this.element, renderTraceback(items[0].traceback ?? items[0].error, searchText));
    }
  }

  /** Renders the samples. In a search the selected one comes first, so that its match is visible in a large group. */
  renderGroup(episodes, row, searchText) {
    const getRank = (episode) => (searchText && episode.sample === row.sample ? -1 : episode.sample);
    episodes.sort((left, right) => getRank(left) - getRank(right));
    const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward != null);
    const prompt = getSharedPrompt(episodes);
    const modes = Object.entries(MODES).map(([mode, label]) =>
      createElement(
        "button",
        { name: mode, ariaPressed: String(mode === this.mode), onclick: () => this.onModeChange(mode, row) },
        label,
      ),
    );
    setChildrenPreservingFocus(
      this.element,
      createElement(
        "header.bar",
        createElement(
          "h2",
          row.step ? `Step ${formatNumber(row.step)}, task ` : "Task ",
          createElement("code", row.task_id),
        ),
        createElement(
          "span.muted",
          `${formatCount(episodes.length, "sample")}, mean reward ${formatNumber(computeMean(rewards))}`,
          episodes[0].env && `, in ${episodes[0].env}`,
        ),
        createElement("button.link", { name: "follow", onclick: () => this.onFollow(row) }, "Follow this task"),
        this.progress,
        createElement("span.grow"),
        this.mode === "logprob" && createElement("span.scale", "0", createElement("i"), `${DARKEST_LOGPROB} or less`),
        createElement("span.switch", modes),
      ),
      prompt.length > 0 && createElement("div.card.prompt", renderMessages(this.runName, prompt, searchText)),
      createElement(
        "div.samples",
        episodes.map((episode) => this.renderSample(episode, prompt.length, episode.sample === row.sample, searchText)),
      ),
    );
    this.element.classList.remove("pending");
    scrollToMatches(this.element);
  }

  renderSample(episode, sharedPromptLength, isSelected, searchText) {
    const details = [
      formatCount(episode.length ?? 0, "token"),
      episode.turns > 1 && formatCount(episode.turns, "turn"),
      episode.retries > 0 && `retried ${formatCount(episode.retries, "time")}`,
      episode.answer != null && `answer ${formatValue(episode.answer).slice(0, 80)}`,
      ...Object.entries(episode.rewards ?? {}).map(([name, value]) => `${name} ${formatNumber(value)}`),
    ];
    const messages = [...episode.prompt.slice(sharedPromptLength), ...episode.messages];
    return createElement(
      `article.card.sample.${getSignClass(episode.advantage)}-edge.${isSelected ? "chosen" : ""}`,
      createElement(
        "header",
        createElement("span.muted", `#${episode.sample}`),
        episode.reward != null && createElement("span", "reward ", renderNumber("b", episode.reward)),
        episode.advantage != null &&
          createElement(
            "span",
            "advantage ",
            renderNumber(`b.${getSignClass(episode.advantage)}`, episode.advantage, formatSigned),
          ),
        createElement("span.grow"),
        renderBadges(episode),
      ),
      createElement(
        "div.body",
        this.mode === "messages"
          ? renderMessages(this.runName, messages, searchText)
          : renderSequences(episode, this.mode),
        episode.traceback && renderTraceback(episode.traceback, searchText),
      ),
      createElement("footer", details.filter(Boolean).join(" · ")),
    );
  }
}

/** Returns the leading messages that all samples have in common. An environment may add others to each sample. */
function getSharedPrompt(episodes) {
  const first = episodes[0]?.prompt ?? [];
  const firstDifferenceIndex = first.findIndex((message, index) =>
    episodes.some((episode) => JSON.stringify(episode.prompt[index]) !== JSON.stringify(message)),
  );
  return firstDifferenceIndex < 0 ? first : first.slice(0, firstDifferenceIndex);
}

function renderSequences({ sequences = [], was_trained, has_secret }, mode) {
  if (has_secret)
    return createElement("p.muted", "This episode's tokens are hidden, since a tool result holds a secret.");
  if (!sequences.length)
    return createElement("p.muted", "This episode has no token ids. An endpoint may give only text.");
  return sequences.map((sequence, index) => {
    const start = Math.max(0, sequence.trained.indexOf(1) - PROMPT_TOKENS_SHOWN);
    return [
      !was_trained &&
        !index &&
        mode === "trained" &&
        createElement("p.muted", "This episode was not trained on. Its sampled tokens are grey."),
      sequences.length > 1 && createElement("p.muted", `Sequence ${index + 1} of ${sequences.length}`),
      !sequence.pieces && createElement("p.muted", "No tokenizer was found, so these are ids."),
      createElement(
        `div.tokens.${mode}.${was_trained ? "" : "unused"}`,
        start > 0 && renderExpandButton(formatCount(start, "earlier token"), () => renderTokens(sequence, 0, start)),
        renderTokens(sequence, start, sequence.token_ids.length),
      ),
    ];
  });
}

/** Renders up to `maxCount` tokens from `start`. Each expansion doubles the count. */
function renderTokens(sequence, start, end, maxCount = INITIAL_TOKEN_COUNT) {
  const stop = Math.min(end, start + maxCount);
  const tokens = sequence.token_ids.slice(start, stop).map((id, offset) => {
    const index = start + offset;
    const token = { id, index: index, isTrained: Boolean(sequence.trained[index]), logprob: sequence.logprobs[index] };
    const piece = sequence.pieces ? sequence.pieces[index].replaceAll("\n", "↵\n") : `${id} `;
    const style = token.isTrained
      ? { "--surprise": Math.sqrt(Math.max(0, Math.min(1, token.logprob / DARKEST_LOGPROB))) }
      : {};
    return createElement(`span.token.${token.isTrained ? "on" : ""}`, { token, style }, piece || null);
  });
  return [
    tokens,
    stop < end &&
      renderExpandButton(formatCount(end - stop, "more token"), () => renderTokens(sequence, stop, end, 2 * maxCount)),
  ];
}
