// The socket to the host. Everything here is synchronous, because tools are.
'use strict';

const fs = require('fs');

// A cell may declare these names for itself, and that would hide them from the driver too.
const { Atomics, Buffer, JSON, Math } = global;

const FD = 60;
const LINE_LIMIT = 16 << 20;
const READ_SIZE = 1 << 16;
const FIELDS = 3;
const LONGEST_NAP_MS = 10;

const neverNotified = new Int32Array(new SharedArrayBuffer(4));

/** Makes a blocking call of one that may find its descriptor not ready. */
function patiently(attempt) {
  for (let nap = 0.05; ; nap = Math.min(nap * 1.5, LONGEST_NAP_MS)) {
    try {
      return attempt();
    } catch (error) {
      if (error.code !== 'EAGAIN' && error.code !== 'EINTR') throw error;
    }
    Atomics.wait(neverNotified, 0, 0, nap);
  }
}

function writeAll(fd, bytes) {
  for (let sent = 0; sent < bytes.length; ) sent += patiently(() => fs.writeSync(fd, bytes, sent));
}

function encode(message) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`;
  return Buffer.from(`${JSON.stringify(message).replace(/[\x7f-\uffff]/g, escape)}\n`, 'latin1');
}

class Channel {
  #shield;
  #fields = [];
  #partial = [];

  /** `shield` runs a step that an interrupt must not cut in two. */
  constructor(shield = (step) => step()) {
    this.#shield = shield;
  }

  send(bytes) {
    this.#shield(() => writeAll(FD, bytes));
  }

  sendEndMark(status) {
    this.send(Buffer.of(0, status));
  }

  /** Takes bytes that were read from the socket. */
  accept(bytes) {
    let start = 0;
    for (let end; (end = bytes.indexOf(0, start)) >= 0; start = end + 1) {
      this.#fields.push(Buffer.concat([...this.#partial, bytes.subarray(start, end)]).toString());
      this.#partial = [];
    }
    this.#partial.push(Buffer.from(bytes.subarray(start)));
  }

  /** The next whole message among the bytes accepted, if there is one. */
  take() {
    return this.#fields.length >= FIELDS ? this.#fields.splice(0, FIELDS) : undefined;
  }

  /** Waits for the next message. Undefined means that the host has gone. */
  receive() {
    const buffer = Buffer.allocUnsafe(READ_SIZE);
    const readSome = () => {
      const size = fs.readSync(FD, buffer);
      this.accept(buffer.subarray(0, size));
      return size;
    };
    let message;
    while (!(message = this.take()) && patiently(() => this.#shield(readSome)) > 0);
    return message;
  }
}

module.exports = { Channel, FD, LINE_LIMIT, READ_SIZE, encode, writeAll };
