// Renders messages and long text. Long content is collapsed, except around the matches of a search.

const INITIAL_CHARACTER_COUNT = 6000;
const MATCH_CONTEXT_LENGTH = 200;
const INITIAL_MESSAGE_COUNT = 60;
const MAX_SHOWN_MATCHES = 100;

/** Returns up to `maxCount` `[start, end]` ranges of `searchText` in a text block, in any letter case. */
function findMatches({ text, is_json }, searchText, maxCount) {
  if (!searchText) return [];
  // These are the spellings of get_json_spellings in message_text.py.
  const compact = searchText.replaceAll('": ', '":').replaceAll(', "', ',"');
  const spellings = is_json
    ? [searchText, JSON.stringify(searchText).slice(1, -1), compact, compact.replaceAll('":', '": ')]
    : [searchText];
  const pattern = new RegExp(
    spellings.map((spelling) => spelling.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")).join("|"),
    "giu",
  );
  const ranges = [];
  for (const match of text.matchAll(pattern)) {
    if (ranges.push([match.index, match.index + match[0].length]) === maxCount) break;
  }
  return ranges;
}

/**
 * Renders the `visibleRanges` of a sequence with `renderRange`, and each gap with `renderGap`.
 * Both get a start and an end. The ranges are sorted by their start, and may overlap.
 */
function renderRanges(length, visibleRanges, renderRange, renderGap) {
  const mergedRanges = [];
  for (const [start, end] of visibleRanges) {
    const previous = mergedRanges.at(-1);
    if (previous && start <= previous[1]) previous[1] = Math.max(previous[1], Math.min(end, length));
    else mergedRanges.push([start, Math.min(end, length)]);
  }
  return mergedRanges.map(([start, end], index) => {
    const nextStart = mergedRanges[index + 1]?.[0] ?? length;
    return [renderRange(start, end), end < nextStart && renderGap(end, nextStart)];
  });
}

/** Renders up to `maxCount` messages, and those with a match. Each expansion doubles the count, as it does for text. */
function renderMessages(runName, messages, searchText, maxCount = INITIAL_MESSAGE_COUNT) {
  const hasMatch = (message) => message.blocks.some((block) => findMatches(block, searchText, 1).length);
  const matchRanges = messages.flatMap((message, index) => (hasMatch(message) ? [[index, index + 1]] : []));
  const isFirstMatchDistant = maxCount === INITIAL_MESSAGE_COUNT && matchRanges[0]?.[1] > maxCount;
  return renderRanges(
    messages.length,
    [[0, isFirstMatchDistant ? 1 : maxCount], ...matchRanges.slice(0, MAX_SHOWN_MATCHES)],
    (start, end) => messages.slice(start, end).map((message) => renderMessage(runName, message, searchText)),
    (start, end) => {
      const label =
        formatCount(end - start, "more message") +
        (matchRanges.some(([index]) => start <= index && index < end) ? ", with further matches" : "");
      const hiddenMessages = messages.slice(start, end);
      return renderExpandButton(label, () => renderMessages(runName, hiddenMessages, searchText, 2 * maxCount));
    },
  );
}

function renderMessage(runName, { role, blocks }, searchText) {
  const selectors = { content: "div.text", call: "div.call", field: "div.text.aside" };
  return createElement(
    `div.message.${["assistant", "tool"].includes(role) ? role : ""}`,
    createElement("span.role", { title: escapeControlCharacters(String(role)) }, role),
    createElement(
      "div",
      blocks.map((block) =>
        createElement(
          selectors[block.type ?? "content"],
          block.label && createElement("b", `${block.label.replaceAll("_", " ")}: `),
          block.image ? renderImage(runName, block.image) : renderText(block, searchText),
        ),
      ),
      blocks.every((block) => block.type === "field") && createElement("div.muted", "(empty)"),
    ),
  );
}

function renderImage(runName, imageHash) {
  const image = createElement("img", { alt: "[image]", title: imageHash });
  const showNotice = () => image.replaceWith(createElement("span.muted", "(image not available)"));
  dataSource.fetchImage(runName, imageHash).then((url) => (url ? (image.src = url) : showNotice()), showNotice);
  return image;
}

/** Returns the start of a text block, and each match of `searchText`, marked and with its context. */
function renderText(block, searchText, maxLength = INITIAL_CHARACTER_COUNT) {
  const { text } = block;
  const alignToCodePoint = (offset) => (text.codePointAt(offset - 1) > 0xffff ? offset + 1 : offset);
  const matches = findMatches(block, searchText, MAX_SHOWN_MATCHES + 1);
  const isFirstMatchDistant = maxLength === INITIAL_CHARACTER_COUNT && matches[0]?.[1] > maxLength;
  const contexts = matches
    .slice(0, MAX_SHOWN_MATCHES)
    .map(([start, end]) => [Math.max(0, start - MATCH_CONTEXT_LENGTH), end + MATCH_CONTEXT_LENGTH]);
  const visibleRanges = [[0, isFirstMatchDistant ? MATCH_CONTEXT_LENGTH : maxLength], ...contexts];
  const renderRange = (start, end) => {
    const part = { ...block, text: text.slice(start, end) };
    const renderMark = (markStart, markEnd) =>
      markStart < markEnd && createElement("mark", part.text.slice(markStart, markEnd));
    return renderRanges(
      part.text.length,
      [[0, 0], ...findMatches(part, searchText, Infinity)],
      renderMark,
      (...range) => part.text.slice(...range),
    );
  };
  const renderGap = (start, end) => {
    const rest = { ...block, text: text.slice(start, end) };
    const label =
      formatCount(end - start, "more character") +
      (findMatches(rest, searchText, 1).length ? ", with further matches" : "");
    return renderExpandButton(label, () => renderText(rest, searchText, 2 * maxLength));
  };
  return renderRanges(
    text.length,
    visibleRanges.map((range) => range.map(alignToCodePoint)),
    renderRange,
    renderGap,
  );
}

const renderTraceback = (text, searchText) => createElement("pre.error", renderText({ text }, searchText));

/** Scrolls each scrollable descendant of `element` to its first match. The page itself does not move. */
function scrollToMatches(element) {
  for (const container of element.querySelectorAll(".prompt, .sample .body")) {
    const mark = container.querySelector("mark");
    if (!mark) continue;
    const offset = mark.getBoundingClientRect().top - container.getBoundingClientRect().top;
    if (offset > 120) container.scrollTop += offset - 60;
  }
}
