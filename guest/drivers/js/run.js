// Preloaded with --require: adds the host's tools, picks the kind of module, and reports an uncaught error.
'use strict';

/** What Node calls the code of `-e` if it is a module. */
function evalUrl() {
  return `${require('url').pathToFileURL(startFolder).href.replace(/\/$/, '')}/[eval1]`;
}

/** The user's main code, and the names it goes by in a stack. */
function mainScript(entry) {
  const { pathToFileURL } = require('url');
  if (process._eval !== undefined) {
    const asModule = evalUrl();
    return { source: process._eval, names: ['[eval]', asModule, asModule.replace('[eval1]', '%5Beval1%5D')] };
  }
  try {
    const path = require.resolve(entry);
    return { source: require('fs').readFileSync(path, 'utf8'), names: [path, pathToFileURL(path).href] };
  } catch {
    return { source: '', names: [] };
  }
}

/** Node tells where an ES module fails to parse only on standard error, so another Node is asked. */
function placeInModule(source) {
  const { stderr } = require('child_process').spawnSync(process.execPath, ['--input-type=module', '--check'], {
    input: source,
    encoding: 'utf8',
    env: {},
  });
  return require('./errors.js').placeInQuote(stderr ?? '', ['[stdin]']);
}

function report(thrown, entry) {
  const errors = require('./errors.js');
  const { Channel, encode } = require('./channel.js');
  const { source, names } = mainScript(entry);
  const stack = errors.stackOf(thrown);
  let place = errors.placeInFrames(stack, names);
  if (!place && thrown instanceof SyntaxError) {
    place = errors.placeInQuote(stack, names) ?? (stack.includes('/esm/') ? placeInModule(source) : undefined);
  }
  new Channel().send(encode({ error: errors.describe(thrown, place, source, errors.render(thrown)) }));
}

/** Steps in once, as Node is about to compile the main code as CommonJS. */
function interceptMain() {
  const Module = require('module');
  const compile = Module.prototype._compile;
  Module.prototype._compile = function (content, filename, ...rest) {
    const isEval = this.id === '[eval]';
    if (!isEval && this.id !== '.') return compile.call(this, content, filename, ...rest);
    Module.prototype._compile = compile;
    const source = isEval ? process._eval : content;
    const mayBeModule = Module.register && !filename.endsWith('.cjs') && /\b(import|export|await)\b/.test(source);
    if (mayBeModule && require('./esm.js').needsModule(source)) {
      require('./esm.js').runAsModule(isEval ? evalUrl() : require('url').pathToFileURL(filename).href, source);
      return () => {}; // Node calls what the wrapper of `-e` returns.
    }
    if (isEval) process.mainModule = this; // `require.main` is taken from there.
    return compile.call(this, content, filename, ...rest);
  };
}

function install() {
  // Forks and cluster workers are started with these options.
  const option = process.execArgv.indexOf('--require');
  if (option >= 0) process.execArgv.splice(option, 2);

  if (process._eval !== undefined) process.title = 'node'; // Or `pgrep -f` would find the code's own text.

  const toolNames = process.env.THAW_TOOLS;
  delete process.env.THAW_TOOLS;
  if (toolNames) {
    const { Channel } = require('./channel.js');
    const { Tools } = require('./tools.js');
    new Tools(new Channel()).offer(toolNames);
  }

  interceptMain();
  const entry = process.argv[1];
  process.on('uncaughtExceptionMonitor', (thrown) => {
    if (process.listenerCount('uncaughtException') > 0 || process.hasUncaughtExceptionCaptureCallback()) return;
    try {
      report(thrown, entry);
    } catch {
      // Throwing here would replace the user's error and exit code.
    }
  });
}

const startFolder = process.cwd();
if (require('worker_threads').isMainThread) install();
