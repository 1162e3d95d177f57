// Neither V8's generator nor OpenSSL's can be reseeded from here, so a copy of an interpreter draws from the kernel.
'use strict';

const { openSync, readSync } = require('fs');

// A cell may declare these names for itself, and that would hide them from the driver too.
const { Buffer, Math, Object, Uint8Array, Uint32Array } = global;

let kernel;

function fill(bytes) {
  kernel ??= openSync('/dev/urandom', 'r');
  for (let done = 0; done < bytes.length; ) done += readSync(kernel, bytes, done, bytes.length - done);
}

let unseeded = Math.random; // Code seeds it by putting a function of its own there.

function replaceMathRandom() {
  if (Math.random !== unseeded) return;
  const words = new Uint32Array(1024);
  let used = words.length;
  Math.random = unseeded = function random() {
    if (used === words.length) {
      fill(new Uint8Array(words.buffer));
      used = 0;
    }
    return ((words[used++] >>> 5) * 2 ** 26 + (words[used++] >>> 6)) / 2 ** 53;
  };
}

/** Each calls the original first, which checks the arguments. Keys are still made from OpenSSL's own numbers. */
function replaceCrypto() {
  const crypto = require('crypto');
  const { randomBytes, randomFillSync, randomInt } = crypto;
  const refill = (target, offset = 0, size = undefined) => {
    const unit = target.BYTES_PER_ELEMENT ?? 1;
    const length = size === undefined ? target.byteLength - offset * unit : size * unit;
    fill(new Uint8Array(target.buffer ?? target, (target.byteOffset ?? 0) + offset * unit, length));
    return target;
  };
  const answer = (callback, value) => (callback ? void require('process').nextTick(callback, null, value) : value);
  const callbackOf = (words) => (typeof words.at(-1) === 'function' ? words.pop() : undefined);
  const own = {
    randomBytes: (size, callback) => answer(callback, refill(randomBytes(size))),
    randomFillSync: (target, ...range) => refill(randomFillSync(target, ...range), ...range),
    randomFill: (...words) => answer(callbackOf(words), own.randomFillSync(...words)),
    randomInt(...words) {
      const callback = callbackOf(words);
      randomInt(...words);
      const [min, max] = words.length > 1 ? words : [0, words[0]];
      const fair = 2 ** 48 - (2 ** 48 % (max - min));
      let drawn;
      do drawn = own.randomBytes(6).readUIntBE(0, 6);
      while (drawn >= fair);
      return answer(callback, min + (drawn % (max - min)));
    },
    randomUUID() {
      const bytes = refill(Buffer.alloc(16));
      bytes[6] = (bytes[6] & 0x0f) | 0x40;
      bytes[8] = (bytes[8] & 0x3f) | 0x80;
      return bytes.toString('hex').replace(/(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-');
    },
  };
  Object.assign(crypto, own);
  const web = Object.getPrototypeOf(crypto.webcrypto);
  const { getRandomValues } = web;
  web.getRandomValues = (target) => refill(getRandomValues.call(crypto.webcrypto, target));
  web.randomUUID = own.randomUUID;
  require('module').syncBuiltinESMExports();
}

let isReplaced = false;

function drawApart() {
  replaceMathRandom(); // Anew, since the copy shares what the last one has read ahead.
  if (!isReplaced) replaceCrypto();
  isReplaced = true;
}

module.exports = { drawApart };
