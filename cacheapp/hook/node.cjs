// Node loads this at start-up under `cacheapp run`. It sends model calls to the run, and leaves all else alone.
//
// LIBRARY INTERNALS: this wraps `Module._load` and `ChildProcess.prototype.spawn`, and reads the options of an undici
// Agent. `tests/runs/test_libraries.py` fails when the second changes. The others only concern the undici package.
"use strict";

const fs = require("node:fs");
const path = require("node:path");

const HEADER = "cacheapp-hook";
const noted = new Set();
let run;

function note(kind, address) {
  const line = `${kind} ${address}\n`;
  if (!noted.has(line)) {
    noted.add(line);
    try {
      fs.appendFileSync(path.join(__dirname, "hosts.txt"), line);
    } catch {}
  }
}

const matches = (pattern, text) => new RegExp(`^(?:${pattern})$`, "i").test(text);

function isWanted(method, url, contentType, isUpgrade) {
  if (!/^https?:$/.test(url.protocol) || url.host === `127.0.0.1:${run.port}`) return false;
  if (!matches(run.passed, url.host)) {
    const watched = path.join(__dirname, `watched-${Buffer.from(url.host).toString("hex")}`);
    if (matches(run.hosts, url.host) || fs.existsSync(watched)) return true;
    // Only Hugging Face's client posts a model call to the root, and AWS's SDKs post all else there.
    const isOther = url.pathname === "/" && !/^application\/json/.test(contentType ?? "");
    if (!isOther && new RegExp(run.paths[isUpgrade ? "POST" : method] ?? "(?!)").test(unescape(url.pathname))) return true;
    // Offline, the run also looks at what may be a model call on a route that it does not know, or asks for a token.
    const mayAsk = method === "POST" && /^$|^application\/(json|x-www-form)|^text\/plain/.test(contentType ?? "");
    if (run.offline && (mayAsk || url.pathname.endsWith("/openid-configuration"))) return true;
  }
  note("reached", url.host);
  return false;
}

function header(url, more) {
  const test = (process.env.PYTEST_CURRENT_TEST ?? "").replace(/ \(\w+\)$/, "");
  const scope = test && `test ${test}` !== run.outside.test ? [`test ${test}`] : [];
  const tls = process.env.NODE_TLS_REJECT_UNAUTHORIZED === "0" ? { verify: false } : null;
  const told = JSON.stringify({ password: run.password, origin: url.origin, scope, tls, proxy: null, ...more });
  return told.replace(/[^ -~]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const atTheRun = (url) => `http://127.0.0.1:${run.port}${url.pathname}${url.search}`;

// Calls that a program starts in one order may reach the run in another, so each says which it is.
let calls = 0;

function wrapFetch(original, library) {
  return async function fetch(input, init) {
    let url;
    try {
      url = new URL(input?.url ?? input);
    } catch {
      return original(input, init);
    }
    const method = (init?.method ?? input?.method ?? "GET").toUpperCase();
    const type = new Headers(init?.headers ?? input?.headers).get("content-type");
    if (!isWanted(method, url, type)) return original(input, init);
    const caller = `call ${++calls}`;
    const request = new library.Request(input, init);
    const body = request.body ? await request.arrayBuffer() : undefined;
    const plain = { method, body, headers: [...request.headers], signal: request.signal };
    const headers = [...plain.headers, [HEADER, header(url, { resends: true, caller, ...tlsOf(connectOf(init)) })]];
    const response = await original(atTheRun(url), { ...plain, headers, redirect: "manual" });
    const again = { ...init, ...plain, redirect: request.redirect };
    if (response.headers.has(HEADER)) return original(url, again);
    const location = response.headers.get("location");
    if (location && [301, 302, 303, 307, 308].includes(response.status) && request.redirect !== "manual") {
      if (request.redirect === "error") throw new TypeError("fetch failed", { cause: new Error("unexpected redirect") });
      const next = new URL(location, url);
      const kept = plain.headers.filter(([name]) => next.origin === url.origin || !/^(authorization|cookie)$/.test(name));
      if (response.status >= 307) return fetch(next, { ...again, headers: kept });
      const bare = kept.filter(([name]) => !name.startsWith("content-"));
      return fetch(next, { ...again, method: "GET", body: undefined, headers: bare });
    }
    return Object.defineProperty(response, "url", { value: url.href });
  };
}

// What an undici Agent was told about its connections.
function connectOf(init) {
  const agent = init?.dispatcher ?? globalThis[Symbol.for("undici.globalDispatcher.1")] ?? {};
  const options = Object.getOwnPropertySymbols(agent).find((each) => each.description === "options");
  return agent[options]?.connect ?? {};
}

function tlsOf(options) {
  const { ca, cert, key, passphrase, rejectUnauthorized } = { ...options.agent?.options, ...options };
  if (!(ca || cert || rejectUnauthorized === false)) return {};
  const saved = (pem) => {
    const text = [pem].flat().join("\n");
    const file = path.join(__dirname, `${require("node:crypto").createHash("sha256").update(text).digest("hex")}.pem`);
    if (!fs.existsSync(file)) fs.writeFileSync(file, text, { mode: 0o600 });
    return file;
  };
  const tls = { verify: rejectUnauthorized !== false, roots: ca ? [saved(ca)] : [], system: !ca };
  return { tls: { ...tls, hostname: tls.verify, cert: cert && key && [saved(cert), saved(key), passphrase] } };
}

// This covers axios, node-fetch and the AWS SDK.
function wrapRequest(module, protocol, plainRequest) {
  const original = module.request;
  module.request = function request(...given) {
    let sent, host;
    const callback = given.find((each) => typeof each === "function");
    try {
      const named = typeof given[0] === "string" || given[0] instanceof URL;
      const own = given.slice(named ? 1 : 0).find((each) => typeof each === "object");
      const options = { ...(named ? require("node:url").urlToHttpOptions(new URL(given[0])) : {}), ...own };
      host = options.hostname ?? options.host ?? "localhost";
      const port = options.port ? `:${options.port}` : "";
      const url = new URL(options.path ?? "/", `${protocol}//${host.includes(":") ? `[${host}]` : host}${port}`);
      const said = (wanted) => Object.entries(options.headers ?? {}).find(([name]) => name.toLowerCase() === wanted)?.[1];
      const isProxied = !(options.path ?? "/").startsWith("/") || options.socketPath || Array.isArray(options.headers);
      if (!isProxied && isWanted((options.method ?? "GET").toUpperCase(), url, said("content-type"), said("upgrade"))) {
        const headers = { ...options.headers, [HEADER]: header(url, { caller: `call ${++calls}`, ...tlsOf(options) }) };
        const { method, signal, timeout, auth } = options;
        sent = [atTheRun(url), { method, signal, timeout, auth, headers }, callback];
      }
    } catch {}
    if (!sent) return original.apply(this, given);
    const made = plainRequest(...sent);
    const emit = made.emit;
    made.emit = function (event, response, ...rest) {
      const code = event === "response" && response.headers[HEADER];
      if (!code) return emit.call(this, event, response, ...rest);
      response.resume();
      emit.call(this, "error", Object.assign(new Error(`connect ${code} ${host}`), { code, syscall: "connect" }));
      return true;
    };
    return made;
  };
  module.get = (...given) => module.request(...given).end();
}

// Offline, this stops a client that neither hands its calls over nor uses the run's proxy.
function refuseModelHosts(dns) {
  const original = dns.lookup;
  dns.lookup = function lookup(host, ...rest) {
    if (!host || ["localhost", "127.0.0.1", "::1"].includes(host) || !matches(run.hosts, host) || matches(run.passed, host)) {
      return original.call(this, host, ...rest);
    }
    note("refused", host);
    const error = new Error(`cacheapp: the run is offline, so ${host} is not reached`);
    process.nextTick(rest.at(-1), Object.assign(error, { code: "ENOTFOUND" }));
  };
  Object.defineProperties(dns.lookup, Object.getOwnPropertyDescriptors(original));
}

// The run cannot see into HTTP/2, which gRPC and some of AWS's clients use.
function wrapHttp2(http2) {
  const original = http2.connect;
  http2.connect = function connect(authority, ...rest) {
    const { host } = typeof authority === "string" ? new URL(authority) : authority;
    const isOwn = /^(localhost|127\.0\.0\.1|\[::1\])(:|$)/.test(host) && !matches(run.hosts, host);
    const isRefused = run.offline && !isOwn && !matches(run.passed, host);
    note(isRefused ? "refused" : "reached", host);
    const session = original.call(this, authority, ...rest);
    if (isRefused) session.destroy(new Error(`cacheapp: the run is offline, so ${host} is not reached`));
    return session;
  };
  Object.defineProperties(http2.connect, Object.getOwnPropertyDescriptors(original));
}

function withHook(env) {
  const made = { ...env };
  for (const [name, [part, separator]] of env.CACHEAPP_RUN_PROXY ? Object.entries(run.loaders) : []) {
    if (!String(env[name]).includes(part)) made[name] = [part, env[name]].filter(Boolean).join(separator);
  }
  return made;
}

// An npm script, or a tool such as cross-env, may set the variables that load the hook.
function keepHookInChildren(module) {
  const { spawn } = module.ChildProcess.prototype;
  module.ChildProcess.prototype.spawn = function (options) {
    const env = Object.fromEntries((options.envPairs ?? []).map((pair) => /^(.[^=]*)=?(.*)/s.exec(pair).slice(1)));
    options.envPairs &&= Object.entries(withHook(env)).map((pair) => pair.join("="));
    const isScript = env.npm_lifecycle_event && options.args?.[1] === "-c" && options.args[2];
    for (const [name, loader] of isScript ? Object.entries(run.loaders) : []) {
      const escaped = loader.join("").replace(/[^\w/:.-]/g, "\\$&");
      const assignment = new RegExp(run.assignment.replace("NAME", name), "g");
      options.args[2] = options.args[2].replace(assignment, (whole, start) => (start ? start + escaped : whole));
    }
    return spawn.call(this, options);
  };
  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    const original = module[name];
    module[name] = (...given) => original(...given.map((each) => (each?.env ? { ...each, env: withHook(each.env) } : each)));
  }
}

function wrapUndici(Module) {
  const load = Module._load;
  const wrapped = new WeakSet();
  Module._load = function (name, ...rest) {
    const loaded = load.call(this, name, ...rest);
    if (/(^|[\\/])undici([\\/]index\.js)?$/.test(name) && loaded.fetch && !wrapped.has(loaded)) {
      wrapped.add(loaded);
      loaded.fetch = wrapFetch(loaded.fetch, loaded);
    }
    return loaded;
  };
}

try {
  run = JSON.parse(fs.readFileSync(path.join(__dirname, "settings.json"), "utf8"));
  const http = require("node:http");
  const plainRequest = http.request;
  if (globalThis.fetch) globalThis.fetch = wrapFetch(globalThis.fetch, globalThis);
  wrapRequest(http, "http:", plainRequest);
  wrapRequest(require("node:https"), "https:", plainRequest);
  wrapUndici(require("node:module"));
  wrapHttp2(require("node:http2"));
  keepHookInChildren(require("node:child_process"));
  if (run.offline) refuseModelHosts(require("node:dns"));
  require("node:module").syncBuiltinESMExports();
} catch {
  // The program then goes by the proxy variables, where its version of Node reads them.
}
