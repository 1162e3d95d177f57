// Turns a thrown value into the `error` message.
'use strict';

const util = require('util');

// A cell may declare these names for itself, and that would hide them from the driver too.
const { Buffer, Error, Math, Number, String } = global;

// In UTF-16 units. JSON takes up to 6 bytes for one, and the whole must fit in a line.
const TEXT_LIMIT = 1_000_000;
const FRAME = /^\s+at /;

function isError(thrown) {
  return util.types.isNativeError(thrown) || thrown instanceof Error;
}

/** The user's getters and custom inspectors may throw. */
function attempt(read, fallback) {
  try {
    return read();
  } catch {
    return fallback;
  }
}

function shorten(text) {
  const half = TEXT_LIMIT / 2;
  const short = text.length > TEXT_LIMIT ? `${text.slice(0, half)}\n[...]\n${text.slice(-half)}` : text;
  return Buffer.from(short).toString(); // A lone surrogate has no UTF-8 form.
}

function stackOf(thrown) {
  return attempt(() => (isError(thrown) ? String(thrown.stack) : ''), '');
}

/** The innermost frame in a script that goes by one of `names`. Its column is in UTF-16 units. */
function placeInFrames(stack, names) {
  for (const frame of stack.split('\n').filter((line) => FRAME.test(line))) {
    for (const name of names) {
      const start = Math.max(frame.indexOf(` ${name}:`), frame.indexOf(`(${name}:`));
      const match = start >= 0 && /^(\d+):(\d+)/.exec(frame.slice(start + name.length + 2));
      if (match) return { line: Number(match[1]), column: Number(match[2]) };
    }
  }
  return undefined;
}

/** The place that Node quotes above a syntax error: the name and line, the source, and carets. */
function placeInQuote(text, names) {
  const match = /^(.*):(\d+)\n[^\n]*\n(?:([ \t]*)\^)?/.exec(text);
  if (!match || !names.includes(match[1])) return undefined;
  return { line: Number(match[2]), column: match[3] === undefined ? null : match[3].length + 1 };
}

function inCharacters({ line, column }, source) {
  const text = source.split(/\r\n|[\n\r\u2028\u2029]/)[line - 1];
  if (column === null || text === undefined) return column;
  return [...text.slice(0, column - 1).replace(/^\ufeff/, '')].length + 1;
}

function render(thrown, isHidden = () => false) {
  const text = attempt(() => util.inspect(thrown), stackOf(thrown));
  const kept = [];
  for (const line of text.split('\n')) {
    if (!FRAME.test(line) || !(line.includes(`${__dirname}/`) || isHidden(line))) kept.push(line);
    else if (line.endsWith(' {')) kept[kept.length - 1] += ' {'; // The error's properties follow.
  }
  return `${isError(thrown) ? '' : 'Uncaught '}${kept.join('\n')}\n`;
}

function typeOf(thrown) {
  if (!isError(thrown)) return thrown === null ? 'null' : typeof thrown;
  return String(thrown.name === 'Error' ? thrown.constructor.name || 'Error' : thrown.name);
}

function messageOf(thrown) {
  if (typeof thrown === 'string') return thrown;
  return isError(thrown) ? String(thrown.message) : util.inspect(thrown);
}

function describe(thrown, place, source, traceback) {
  return {
    type: shorten(attempt(() => typeOf(thrown), 'Error')),
    message: shorten(attempt(() => messageOf(thrown), '')),
    line: place ? place.line : null,
    column: place ? inCharacters(place, source) : null,
    traceback: shorten(traceback),
  };
}

module.exports = { attempt, describe, placeInFrames, placeInQuote, render, shorten, stackOf };
