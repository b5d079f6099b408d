// Formats numbers, times and texts for people.

const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumFractionDigits: 1 });

export const count = (number = 0) => number.toLocaleString('en');
export const amount = (number = 0) => (number < 10_000 ? count(number) : compact.format(number));
export const plural = (number = 0, noun) => `${count(number)} ${noun}${number === 1 ? '' : 's'}`;
export const tokens = (usage) => (usage?.promptTokens ?? 0) + (usage?.completionTokens ?? 0);

export function dollars(cost) {
  if (cost == null) return '–';
  const digits = cost > 0 && cost < 0.1 ? 4 : 2;
  return `$${cost.toLocaleString('en', { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

/** Returns a cost with all its digits, leaving out only the noise of floating point. */
export const exactDollars = (cost) => `$${cost.toLocaleString('en', { minimumFractionDigits: 2, maximumFractionDigits: 9 })}`;

export function size(bytes = 0) {
  const unit = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${unit ? (bytes / 1024 ** unit).toFixed(1) : bytes} ${['B', 'KiB', 'MiB', 'GiB'][unit]}`;
}

export function duration(milliseconds) {
  const seconds = Math.max(0, milliseconds) / 1000;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const [large, small, units] =
    seconds < 3600 ? [60, 1, 'ms'] : seconds < 86400 ? [3600, 60, 'hm'] : [86400, 3600, 'dh'];
  return `${Math.floor(seconds / large)}${units[0]} ${Math.floor((seconds % large) / small)}${units[1]}`;
}

/** Returns the milliseconds in a duration such as `1h30m`. */
export function milliseconds(span = '') {
  const units = { ms: 1, s: 1e3, m: 6e4, h: 36e5, d: 864e5 };
  return [...span.matchAll(/([\d.]+)(ms|[smhd])/g)].reduce((sum, [, number, unit]) => sum + number * units[unit], 0);
}

export function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 1) return 'just now';
  if (minutes < 60) return `${minutes}m ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)}h ago` : `${Math.floor(minutes / 1440)}d ago`;
}

export const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'medium' });

/** Returns how long a Task, or a conversation's latest turn, has taken. A suspended run has no such time. */
export function elapsed({ phase, startedAt, finishedAt }) {
  return startedAt && (finishedAt || phase === 'Running') ? (finishedAt ? Date.parse(finishedAt) : Date.now()) - Date.parse(startedAt) : null;
}

export function sentence(name) {
  const words = name.replaceAll('_', ' ').replace(/([a-z])([A-Z])/g, (_, end, start) => `${end} ${start.toLowerCase()}`);
  return words.charAt(0).toUpperCase() + words.slice(1);
}

/** Matches characters that are invisible, or that reorder the text around them. */
const HIDDEN = /(?![\t\n])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
/** Matches the same characters, and also those that look like a space. */
const HIDDEN_OR_BLANK = new RegExp(String.raw`${HIDDEN.source}|(?! )[\p{Zs}\u2800]`, 'gu');
const LETTER = String.raw`(?![\p{ASCII}\p{Default_Ignorable_Code_Point}])[\p{L}\p{M}\p{S}]`;
/**
 * Matches the invisible characters that belong to a spelling: the joiners of Persian, Indic scripts and emoji, and
 * emoji variation selectors.
 */
const SPELLING = new RegExp(String.raw`(?<=${LETTER})(?:[\u200c\u200d](?=${LETTER})|\ufe0e|\ufe0f)`, 'uy');

/**
 * Replaces invisible characters with their code points. `exact` also replaces those that look like a space, for text
 * that somebody must approve.
 */
export function revealed(text, exact) {
  return text.replace(exact ? HIDDEN_OR_BLANK : HIDDEN, (found, at) => {
    SPELLING.lastIndex = at;
    return SPELLING.test(text) ? found : `‹U+${found.codePointAt(0).toString(16).toUpperCase().padStart(4, '0')}›`;
  });
}

/** Returns a terminal's output without its colours. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: a colour code starts with the escape character.
const plain = (text) => text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, '').replace(/\r+\n?/g, '\n');

export const oneLine = (text = '') => revealed(plain(text.slice(0, 400)).replace(/\s+/g, ' ').trim());

export function commandLine(words = []) {
  return words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(' ');
}

export const agentName = (id = '') => id.replace(/^__/, '');
