// Turns SIGINT into a call on the main thread, even if that thread is stuck in the user's code.
//
// Node delivers signals through the event loop, and `breakOnSigint` covers only code before its first `await`. So a
// worker waits for the signal and tells the main thread. If that does not answer, the worker has V8 unwind its stack.
'use strict';

const childProcess = require('child_process');
const { Session } = require('inspector');
const { performance } = require('perf_hooks');
const vm = require('vm');
const { Worker, isMainThread, parentPort, workerData } = require('worker_threads');

// A cell may declare these names for itself, and that would hide them from the driver too.
const { Atomics, process } = global;

const PATIENCE_MS = 100;
const DELIVERY_MS = 50;
const GUARDS = 16;

// The slots of the memory that both threads share.
const CELL = 0; // The running cell's number, or 0.
const GATE = 1;
const UNUSED = 2;
const SIGNALLED = 3; // 1 if a signal has come since the last cell began.

// The gate's states.
const OPEN = 0;
const SHIELDED = 1;
const UNWINDING = 2;

class Interrupts {
  #shared = new Int32Array(new SharedArrayBuffer(4 * Int32Array.BYTES_PER_ELEMENT));

  /** `onInterrupt` gets the cell's number, and is called again until that cell is no longer the running one. */
  start(onReady, onInterrupt) {
    keepSignalFromListeners();
    lingerAfterInterruptedChildren(this.#shared);
    const worker = new Worker(__filename, { workerData: this.#shared });
    worker.on('message', (cell) => (cell === 0 ? onReady() : onInterrupt(cell)));
  }

  /** The init repeats a signal until it reads the end mark, so the worker may have yet to see the last one. */
  awaitStragglers() {
    if (Atomics.load(this.#shared, SIGNALLED) === 0) return;
    Atomics.wait(this.#shared, UNUSED, 0, DELIVERY_MS);
    Atomics.store(this.#shared, SIGNALLED, 0);
  }

  setRunningCell(number) {
    Atomics.store(this.#shared, CELL, number);
    Atomics.notify(this.#shared, CELL);
  }

  /** Runs a short step that is never unwound. */
  shield(step) {
    let state;
    while ((state = Atomics.compareExchange(this.#shared, GATE, OPEN, SHIELDED)) === UNWINDING) {
      Atomics.wait(this.#shared, GATE, UNWINDING);
    }
    try {
      return step();
    } finally {
      if (state === OPEN) Atomics.store(this.#shared, GATE, OPEN);
    }
  }
}

/** Node would install its own handler for a listener of SIGINT, in place of the worker's. */
function keepSignalFromListeners() {
  for (const event of ['removeListener', 'newListener']) {
    for (const listener of process.listeners(event)) {
      process.off(event, listener);
      process.on(event, (type, ...rest) => type === 'SIGINT' || listener.call(process, type, ...rest));
    }
  }
}

/** The signal ends a child first, and the cell would go on before the worker has lost patience. */
function lingerAfterInterruptedChildren(shared) {
  const linger = (outcome) => {
    if (outcome?.signal === 'SIGINT') Atomics.wait(shared, UNUSED, 0, 5 * PATIENCE_MS);
    return outcome;
  };
  for (const name of ['spawnSync', 'execSync', 'execFileSync']) {
    const run = childProcess[name];
    childProcess[name] = (...args) => {
      try {
        return linger(run(...args));
      } catch (error) {
        throw linger(error);
      }
    };
  }
}

function runUntilSignal(action) {
  globalThis.action = action;
  try {
    vm.runInThisContext('action()', { breakOnSigint: true });
  } catch (error) {
    if (error.code !== 'ERR_SCRIPT_EXECUTION_INTERRUPTED') throw error;
  }
}

/**
 * Outside every `breakOnSigint` the signal is fatal. Each guard covers the gap in which the one within it starts again,
 * so it takes a signal in every one of those gaps, in a row, to end the process.
 */
function runForever(action, guards) {
  for (;;) runUntilSignal(guards === 1 ? action : () => runForever(action, guards - 1));
}

/** `patience` outlasts the call, or signals in quick succession would put off the unwinding forever. */
function endCell(shared, cell, session, patience) {
  for (;;) {
    parentPort.postMessage(cell);
    if (Atomics.wait(shared, CELL, cell, patience.until - performance.now()) !== 'timed-out') return;
    patience.until = performance.now() + PATIENCE_MS;
    while (Atomics.compareExchange(shared, GATE, OPEN, UNWINDING) === SHIELDED) Atomics.wait(shared, UNUSED, 0, 1);
    if (Atomics.load(shared, CELL) === cell) {
      session.connectToMainThread();
      session.post('Runtime.terminateExecution');
    }
    release(shared, session);
  }
}

function release(shared, session) {
  session.disconnect(); // Node would not exit with a debugger attached.
  Atomics.compareExchange(shared, GATE, UNWINDING, OPEN);
  Atomics.notify(shared, GATE);
}

function watch(shared) {
  const session = new Session();
  let announced = false;
  const sleep = () => {
    if (!announced) parentPort.postMessage(0);
    announced = true;
    Atomics.wait(shared, UNUSED, 0);
  };
  const serve = () => {
    release(shared, session); // A signal may have cut the last round short.
    for (;;) {
      runUntilSignal(sleep);
      Atomics.store(shared, SIGNALLED, 1);
      const cell = Atomics.load(shared, CELL);
      const patience = { until: performance.now() + PATIENCE_MS };
      while (cell !== 0 && Atomics.load(shared, CELL) === cell) {
        runUntilSignal(() => endCell(shared, cell, session, patience));
        release(shared, session); // A second signal may have cut it short.
      }
    }
  };
  runForever(serve, GUARDS);
}

if (isMainThread) module.exports = { Interrupts };
else watch(workerData);
