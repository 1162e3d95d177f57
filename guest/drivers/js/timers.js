// An `await` cannot be cancelled. Without its timers, though, an interrupted cell that sleeps or polls never wakes.
'use strict';

const timers = require('timers');
const timerPromises = require('timers/promises');

// A cell may declare these names for itself, and that would hide them from the driver too.
const { Promise, Reflect } = global;

class CellTimers {
  #cancels = new Set();
  #recording = false;

  constructor() {
    for (const name of ['setTimeout', 'setInterval']) {
      globalThis[name] = timers[name] = new Proxy(timers[name], {
        apply: (start, self, args) => {
          const timer = Reflect.apply(start, self, args);
          this.#record(() => timers.clearTimeout(timer));
          return timer;
        },
      });
    }
    const sleep = timerPromises.setTimeout;
    timerPromises.setTimeout = (...args) =>
      new Promise((resolve, reject) => {
        let cancelled = false;
        this.#record(() => (cancelled = true));
        sleep(...args).then((value) => cancelled || resolve(value), reject);
      });
  }

  beginCell() {
    this.#recording = true;
  }

  endCell({ interrupted }) {
    if (interrupted) this.#cancels.forEach((cancel) => cancel());
    this.#cancels.clear();
    this.#recording = false;
  }

  #record(cancel) {
    if (this.#recording) this.#cancels.add(cancel);
  }
}

module.exports = { CellTimers };
