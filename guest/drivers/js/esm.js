// Runs code that only parses as an ES module as one. Node before 22.7 does not detect that itself.
//
// Node loads this file a second time, in the thread of its module hooks.
'use strict';

const fs = require('fs');
const Module = require('module');
const vm = require('vm');

const UNSETTLED_AWAIT = 13; // Node's exit code for it.
const MODULE_ONLY = /^Cannot use (import statement|'import\.meta') outside a module|^Unexpected token 'export'/;

function syntaxErrorOf(body) {
  try {
    vm.compileFunction(body);
    return '';
  } catch (error) {
    return error.message;
  }
}

/** A top-level `await` causes many different messages, so it shows by what an async function makes of the code. */
function needsModule(source) {
  const problem = syntaxErrorOf(source);
  if (!problem || MODULE_ONLY.test(problem)) return problem !== '';
  return /\bawait\b/.test(source) && syntaxErrorOf(`async () => {${source.replace(/^#!/, '//')}\n}`) !== problem;
}

function runAsModule(url, source) {
  Module.register(require('url').pathToFileURL(__filename).href, { data: { url, source } });
  const onUnsettled = () => (process.exitCode ??= UNSETTLED_AWAIT);
  process.once('beforeExit', onUnsettled);
  const raise = (thrown) => {
    throw thrown; // Node quotes no line that says: node-do-not-add-exception-line
  };
  import(url)
    .finally(() => process.off('beforeExit', onUnsettled))
    .catch((thrown) => process.nextTick(raise, thrown));
}

let main;

function initialize(data) {
  main = data;
}

function resolve(specifier, context, next) {
  return specifier === main.url ? { url: main.url, shortCircuit: true } : next(specifier, context);
}

async function load(url, context, next) {
  if (url === main.url) return { format: 'module', source: main.source, shortCircuit: true };
  const loaded = await next(url, context);
  if (loaded.format !== 'commonjs' || !url.endsWith('.js') || url.includes('/node_modules/')) return loaded;
  const source = fs.readFileSync(new URL(url), 'utf8');
  return needsModule(source) ? { format: 'module', source } : loaded;
}

module.exports = { initialize, load, needsModule, resolve, runAsModule };
