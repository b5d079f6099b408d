// Renders the full content of a row: messages, tool arguments, requests and output.

import { fromBase64 } from './api.js';
import { h } from './dom.js';
import { sentence, size } from './format.js';
import { outputOf } from './output.js';
import { block } from './parts.js';
import { pretty, replyBody, replyText, requestBody } from './proxied.js';
import { textOf } from './rows.js';

const asText = (value) => (typeof value === 'string' ? value : JSON.stringify(value, null, 2));

/** Renders every argument of a tool call, with nothing left out. */
export function argumentBlocks({ arguments: given }, style) {
  if (given?.constructor !== Object) return block('Arguments', asText(given), style);
  return Object.entries(given).map(([name, value]) => block(name.slice(0, 200), asText(value) || '""', style));
}

/**
 * Renders a whole request that the gateway holds. In a body that is not text, each unprintable byte is shown as `\xNN`.
 */
export function requestBlocks({ warning, method, url, headers, credentials = [], text, base64 }) {
  const bytes = text == null ? fromBase64(base64) : new TextEncoder().encode(text);
  const shown = (byte) => (byte >= 0x20 && byte < 0x7f ? String.fromCharCode(byte) : `\\x${byte.toString(16).padStart(2, '0')}`);
  let body;
  try {
    body = new TextDecoder('utf-8', { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    body = Array.from(bytes, shown).join('');
  }
  return [
    warning && h('p.warning', warning),
    block('', `${method} ${url}`, 'code whole exact'),
    block('Headers', headers.map(([name, value]) => `${name}: ${value}`).join('\n'), 'code whole exact'),
    block('Credentials that the gateway adds', credentials.join(', '), 'code whole exact'),
    block(`Body, ${size(bytes.length)}`, body, 'code exact'),
  ];
}

function messageBlocks(messages, title, brief) {
  return messages.filter((part) => !part.internalOnly).map((part) => {
    if (part.type === 'text') return block(!brief && title, part.text, 'prose');
    if (brief) return null;
    if (part.type === 'thought') return block('Thought', part.summary.join('\n') || 'Redacted by the provider.', 'prose muted');
    if (part.type === 'tool_call') return block(`Calls ${part.name}`, asText(part.arguments));
    if (part.type === 'tool_result') return block(`Result of ${part.name}`, asText(part.response));
    if (part.type === 'media') return block(sentence(part.kind), [part.mimeType, part.uri].filter(Boolean).join(' '));
    return block(sentence(part.type), part.question ?? asText(part));
  });
}

function replyBlock(reply) {
  return reply && block(`Response, ${reply.status}`, reply.zstd ? 'It is stored compressed, and cannot be shown here.' : pretty(replyBody(reply)));
}

/** Renders a row's content. `brief` leaves out what a transcript does not need, and `find` is searched for in its output. */
export function rowBlocks(row, log, brief, find) {
  // Where the output was logged as it came, the result is only an excerpt, after a line on what went wrong.
  const hasFailedUnseen = ({ outcome, seq }) => outcome !== 'succeeded' && log.printed(row.callId).pieces[0].seq !== seq;
  const of = (event) => {
    if (event.inputs) return messageBlocks(event.inputs, 'Input', brief);
    if (event.messages) return messageBlocks(event.messages, 'Reply', brief);
    if (event.type === 'tool_finished') return hasFailedUnseen(event) && block('Cause', event.output.split('\n')[0], 'prose');
    if (event.type === 'command_finished') return [block('Cause', event.message, 'prose'), block('Files not saved', event.unsaved, 'prose')];
    if (event.type === 'step_finished') return block('Result', pretty(textOf(event)));
    if (event.type === 'approval_requested') return block(!brief && 'Question', event.question);
    if (event.type === 'request_held') return !brief && requestBlocks(event);
    if (event.type === 'approval_decided') return block('Note', event.comment, 'prose');
    if (event.type === 'model_requested') return !brief && block('Request', pretty(requestBody(log.events, event)));
    if (event.reply) return [block(!brief && 'Reply', replyText(event.reply), 'prose'), !brief && replyBlock(event.reply)];
    return block('Error', event.error);
  };
  const parts = row.kind === 'model' ? row.events.toReversed() : row.events;
  const asked = row.call ? argumentBlocks(row.call) : block('', row.command);
  const output = row.callId != null && !(brief && !row.callId) && outputOf(log, { call: row.callId, find });
  const blocks = [asked, parts.map(of), output && h('section.block.printed', { key: 'output' }, h('h3', 'Output'), output)];
  const found = blocks.flat(Infinity).filter(Boolean);
  return found.length ? found : [block('', row.text, row.kind === 'command' ? 'code' : 'prose')];
}
