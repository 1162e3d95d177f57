// A stateful interpreter that runs the cells it is sent.
//
// Start it as `node --no-force-async-hooks-checks cells.js`. Without that option Node exits when an interrupt
// unwinds a timer's callback.
'use strict';

const net = require('net');
const { setImmediate } = require('timers');
const util = require('util');

const { Channel, FD, READ_SIZE, encode, writeAll } = require('./channel.js');
const errors = require('./errors.js');
const { Evaluator } = require('./evaluator.js');
const { Interrupts } = require('./interrupts.js');
const { CellTimers } = require('./timers.js');
const { drawApart } = require('./random.js');
const { Tools } = require('./tools.js');

// A cell may declare these names for itself, and that would hide them from the driver too.
const { Buffer, process } = global;
const { then } = Promise.prototype;

/** Output must be out before the end mark, and a stream that is unwound in mid-write would stay stuck. */
function writeDirectly(stream) {
  stream._handle?.setBlocking?.(true);
  stream.write = (chunk, ...rest) => {
    const encoding = rest.find((each) => typeof each === 'string');
    const callback = rest.find((each) => typeof each === 'function');
    writeAll(stream.fd, typeof chunk === 'string' ? Buffer.from(chunk, encoding) : chunk);
    if (callback) process.nextTick(callback);
    return true;
  };
}

function render(thrown) {
  return errors.render(thrown, (frame) => /[ (]node:(inspector|internal\/stream_base_commons)/.test(frame));
}

class Interpreter {
  #interrupts = new Interrupts();
  #channel = new Channel((step) => this.#interrupts.shield(step));
  #tools = new Tools(this.#channel);
  #evaluator = new Evaluator();
  #timers = new CellTimers();
  #count = 0;
  #running = 0;

  serve() {
    this.#interrupts.start(
      () => this.#listen(),
      (cell) => this.#interrupt(cell),
    );
  }

  #listen() {
    const callback = (size, buffer) => {
      this.#interrupts.shield(() => this.#channel.accept(buffer.subarray(0, size)));
      // Anything but a cell answers a call that was interrupted.
      for (let message; (message = this.#channel.take()); ) {
        if (message[0] === 'copied') errors.attempt(drawApart);
        if (message[0] === 'env') process.env[message[1]] = message[2];
        if (message[0] === 'cd') errors.attempt(() => process.chdir(message[2]));
        if (message[0] === 'cell') this.#run(message[1], message[2]);
      }
    };
    const socket = new net.Socket({ fd: FD, onread: { buffer: Buffer.alloc(READ_SIZE), callback } });
    for (const event of ['end', 'error']) socket.on(event, () => process.exit(0));
  }

  #run(toolNames, code) {
    this.#interrupts.awaitStragglers();
    const cell = (this.#running = ++this.#count);
    const name = `cell-${cell}`;
    this.#tools.offer(toolNames);
    this.#tools.paused = false;
    this.#timers.beginCell();
    this.#interrupts.setRunningCell(cell);
    const finish = (outcome) => {
      // A turn later, so that the promises which the cell has settled have had their say.
      setImmediate(() => cell === this.#running && this.#end(cell, messageFor(outcome, name, code)));
    };
    this.#evaluator.evaluate(code, name, (outcome) => whenSettled(outcome, finish));
  }

  #interrupt(cell) {
    const error = { type: 'Interrupted', message: 'the cell was interrupted', line: null, column: null };
    this.#end(cell, { error: { ...error, traceback: `${error.type}: ${error.message}\n` } }, true);
  }

  #end(cell, message, interrupted = false) {
    this.#interrupts.shield(() => {
      if (cell !== this.#running) return;
      this.#running = 0;
      this.#interrupts.setRunningCell(0);
      this.#tools.paused = true;
      this.#timers.endCell({ interrupted });
      if (message) this.#channel.send(encode(message));
      this.#channel.sendEndMark(message?.error ? 1 : 0);
    });
  }
}

/** Only a native promise is awaited: the `then` of anything else may start work. */
function whenSettled(outcome, done) {
  if (!util.types.isPromise(outcome.value)) return done(outcome);
  then.call(
    outcome.value,
    (value) => done({ value }),
    (thrown) => done({ thrown }),
  );
}

function messageFor(outcome, name, code) {
  if ('thrown' in outcome) {
    const { thrown } = outcome;
    const place = errors.placeInFrames(errors.stackOf(thrown), [name]) ?? outcome.place;
    return { error: errors.describe(thrown, place, code, render(thrown)) };
  }
  if (outcome.value === undefined) return undefined;
  const text = errors.attempt(() => util.inspect(outcome.value), `[${typeof outcome.value}]`);
  return { result: { 'text/plain': errors.shorten(text) } };
}

process.argv.length = 1;
writeDirectly(process.stdout);
writeDirectly(process.stderr);
for (const event of ['uncaughtException', 'unhandledRejection']) {
  process.on(event, (thrown) => errors.attempt(() => process.stderr.write(render(thrown))));
}
new Interpreter().serve();
