// The host's tools, as synchronous functions on globalThis.
'use strict';

const { LINE_LIMIT, encode } = require('./channel.js');

// A cell may declare these names for itself, and that would hide them from the driver too.
const { Boolean, Error, JSON, Object, Reflect, Set, String, globalThis } = global;

class ToolError extends Error {}
ToolError.prototype.name = 'ToolError';

function defineGlobal(name, value) {
  Object.defineProperty(globalThis, name, { value, writable: true, configurable: true });
}

class Tools {
  /** True between cells, when nobody would answer. */
  paused = false;
  #channel;
  #lastId = 0;
  #displaced = new Map();

  constructor(channel) {
    this.#channel = channel;
  }

  /** Replaces the tools on offer with those in a comma-separated list. */
  offer(names) {
    for (const [name, descriptor] of this.#displaced) {
      if (descriptor) Reflect.defineProperty(globalThis, name, descriptor);
      else Reflect.deleteProperty(globalThis, name);
    }
    this.#displaced.clear();
    for (const name of new Set(names.split(',').filter(Boolean))) {
      this.#define(name, this.#function(name));
    }
    if (names) this.#define('ToolError', ToolError);
  }

  #define(name, value) {
    const descriptor = Object.getOwnPropertyDescriptor(globalThis, name);
    this.#displaced.set(name, descriptor);
    // A cell's `var` or `function` makes a global that can be assigned but not redefined.
    if (descriptor?.configurable === false) Reflect.set(globalThis, name, value);
    else defineGlobal(name, value);
  }

  #function(name) {
    const tool = (...args) => {
      const [kind, payload] = this.#call(name, args);
      if (kind !== 'error') return kind === 'text' ? payload : JSON.parse(payload);
      const error = new ToolError(payload);
      Error.captureStackTrace(error, tool);
      throw error; // Node quotes no line that says: node-do-not-add-exception-line
    };
    return Object.defineProperty(tool, 'name', { value: name });
  }

  #call(name, args) {
    if (this.paused) return ['error', `${name}: no cell is running`];
    const id = ++this.#lastId;
    const line = encode({ call: name, id, args, kwargs: {} });
    if (line.length > LINE_LIMIT) return ['error', `${name}: the arguments exceed 16 MiB`];
    this.#channel.send(line);
    for (let answer; (answer = this.#channel.receive()); ) {
      if (answer[1] === String(id)) return [answer[0], answer[2]];
    }
    return ['error', `${name}: the host closed the channel`];
  }
}

module.exports = { Tools, defineGlobal };
