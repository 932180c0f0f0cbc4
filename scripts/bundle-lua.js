// Bundles the Lua modules into one script for each declaration (src/store/contract.ts).
//
// A module is `local name = require('name')` lines, `local M = {}`, its statements, and `return M`. A top-level
// `local`, function or `M.name =` must do nothing but declare, since a script gets only the declarations that it
// reaches.
//
// Redis runs a script's declarations anew on each call, and for a small call they would cost more than its work. So
// constants are written in where they are used, and a function is made only when it is first called: each has a number
// in the table `F`, whose `__index` makes it. So is a variable whose first value takes no call. The exceptions are the
// hot ones (build/hot-lua.js), which have the lowest numbers and are made at once. For the same reason, a field of
// `meta` gets its default of 0 written in where it is read.
import assert from 'node:assert';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import luaparse from 'luaparse';

/**
 * The start of the task's keys. Like a module's variables, it has an underscore, which no name in the Lua files has.
 */
const BASE = 'keys_base';
const META = 'keys_meta';

/** Yields a node and all below it, apart from the `b` of `a.b` and of `{ b = … }`, which is no variable. */
function* walk(node) {
  yield node;
  for (const [name, child] of Object.entries(node)) {
    if (name === 'identifier' && node.type === 'MemberExpression') continue;
    if (name === 'key' && node.type === 'TableKeyString') continue;
    for (const item of [child].flat()) if (item?.type) yield* walk(item);
  }
}

function memberOf(node) {
  const isMember = node?.type === 'MemberExpression' && node.base.type === 'Identifier' && node.indexer === '.';
  return isMember ? { owner: node.base.name, name: node.identifier.name } : undefined;
}

/** The variables that a node declares, other than by `local function`. */
function declaredBy(node) {
  if (node.type === 'LocalStatement' || node.type === 'ForGenericStatement') return node.variables;
  return node.type === 'ForNumericStatement' ? [node.variable] : (node.parameters ?? []);
}

function isVariable({ node }) {
  return node.type !== 'FunctionDeclaration';
}

function literal(value) {
  if (typeof value === 'number') return String(value);
  return `('${value.replace(/[^ -~]|['\\]/g, (char) => `\\${String(char.charCodeAt(0)).padStart(3, '0')}`)}')`;
}

/** One Lua file. Its `names` say what each top-level name stands for in a script, and which statement that needs. */
class Module {
  /** The names of modules, by alias. */
  imports = new Map();
  /** A local by its name, and an export by `M.` and its name. */
  names = new Map();
  /** Its statements that every script with it runs, in order. */
  body = [];

  constructor(name, file, bundler) {
    Object.assign(this, { name, file, bundler, source: readFileSync(join(bundler.root, file), 'utf8') });
    const statements = this.#parse().body.flatMap((node) => this.#declare(node) ?? []);
    for (const statement of statements) {
      // Indents and comments go, and every line keeps its number.
      statement.lua = this.#rewrite(statement.node, statement.needs).replace(/^ *(--.*)?/gm, '');
      if (statement.isHot && isVariable(statement) && statement.needs.size > 0) {
        this.fail(statement.node, 'a hot variable may hold only constants');
      }
    }
  }

  fail(node, message) {
    throw new Error(`${this.file}:${node.loc.start.line}: ${message}`);
  }

  #parse() {
    try {
      return luaparse.parse(this.source, { locations: true, ranges: true, comments: false });
    } catch (error) {
      throw new Error(`${this.file}: ${error.message}`);
    }
  }

  /** Notes the names that a top-level statement declares, and gives the statements whose text a script may need. */
  #declare(node) {
    const [first] = node.init ?? [];
    if (node.type === 'ReturnStatement' || node.variables?.[0].name === 'M') return undefined;
    if (first?.base?.name === 'require') {
      const imported = first.arguments[0].raw.slice(1, -1);
      this.imports.set(
        node.variables[0].name,
        imported === 'format' || imported === 'keys' ? imported : this.bundler.module(imported),
      );
      return undefined;
    }
    const nameOf = (target) => (memberOf(target)?.owner === 'M' ? `M.${target.identifier.name}` : target.name);
    if (node.type === 'FunctionDeclaration') return this.#declareLazily(nameOf(node.identifier), node);
    const targets = node.type === 'LocalStatement' || nameOf(node.variables?.[0] ?? {}) ? node.variables : [];
    if (targets.length > 0 && targets.every((target, at) => this.#isAlias(nameOf(target), node.init[at]))) {
      for (const [at, target] of targets.entries()) {
        const needs = new Set();
        // On one line, so that it moves no line of the code that uses it.
        const lua = this.#rewrite(node.init[at], needs).replace(/\s*\n\s*/g, ' ');
        this.names.set(nameOf(target), { lua: /^\w+$/.test(lua) ? lua : `(${lua})`, needs: [...needs] });
      }
      return undefined;
    }
    if (node.type === 'LocalStatement' && ![...walk(node)].some(({ type }) => type === 'CallExpression')) {
      return targets.map(({ name }, at) => this.#declareLazily(name, node.init[at]));
    }
    const statement = { module: this, node, needs: new Set(), variables: [] };
    for (const name of targets.map(nameOf)) {
      statement.variables.push(`${this.name}_${name.replace('.', '_')}`);
      this.names.set(name, { lua: statement.variables.at(-1), needs: [statement] });
    }
    this.body.push(statement);
    return statement;
  }

  #declareLazily(name, node) {
    const hotNumber = this.bundler.hot.findIndex(([module, hot]) => module === this.name && hot === name) + 1;
    const number = hotNumber || ++this.bundler.lastNumber;
    const statement = { module: this, node, needs: new Set(), number, isHot: hotNumber > 0 };
    this.names.set(name, { lua: `F[${statement.number}]`, needs: [statement] });
    return statement;
  }

  /** A name in capitals is a constant, and `call` and `meta` only shorten other names. */
  #isAlias(name, value) {
    return value && (/^(M\.)?[A-Z_]+$/.test(name) || (name === 'meta' && memberOf(value)) || name === 'call');
  }

  /** Gives a node's Lua as it stands in a script, and adds to `needs` the statements that it rests on. */
  #rewrite(root, needs) {
    const edits = [];
    const isTopLevel = root.type === 'LocalStatement' || root.type === 'FunctionDeclaration';
    let doneUpTo = root.range[0];
    if (root.type === 'FunctionDeclaration') {
      doneUpTo = root.identifier.range[1];
      edits.push([[root.range[0], doneUpTo], 'function']);
    } else if (isTopLevel) {
      edits.push([[root.range[0], root.variables[0].range[0]], '']);
    }
    const nodes = [...walk(root)].sort((a, b) => a.range[0] - b.range[0]);
    const assigned = nodes.flatMap(({ type, variables }) => (type === 'AssignmentStatement' ? variables : []));
    for (const node of nodes) {
      const shadow =
        node !== root || node.parameters
          ? declaredBy(node).find(({ name }) => this.names.has(name) || /^F$|._/.test(name))
          : undefined;
      if (shadow) this.fail(shadow, `${shadow.name} would hide a top-level name`);
      const meaning = node.range[0] >= doneUpTo && this.#meaningOf(node, assigned.includes(node));
      if (!meaning) continue;
      edits.push([node.range, meaning.lua]);
      doneUpTo = node.range[1];
      for (const statement of meaning.needs ?? []) needs.add(statement);
    }
    let [lua, at] = ['', root.range[0]];
    for (const [[from, to], text] of edits) [lua, at] = [lua + this.source.slice(at, from) + text, to];
    return lua + this.source.slice(at, root.range[1]);
  }

  #meaningOf(node, isAssigned) {
    const { format } = this.bundler;
    if (node.type === 'Identifier') return this.names.get(node.name);
    if (memberOf(node.base)?.name === 'meta') this.fail(node, 'a field of meta has its default only as meta.name');
    const { owner, name } = memberOf(node) ?? {};
    if (owner === 'redis' && name === 'call') return { lua: 'call' };
    if (owner === 'meta') {
      const isDeclared = Object.values(format.META).some((fields) => name in fields);
      if (!isDeclared) this.fail(node, `format.ts declares no field "${name}" of meta`);
      const { lua, needs } = this.names.get('meta');
      return { lua: isAssigned ? `${lua}.${name}` : `(${lua}.${name} or 0)`, needs };
    }
    const module = owner === 'M' ? this : this.imports.get(owner);
    if (module === 'format') return { lua: literal(format[name] ?? this.fail(node, `format.ts exports no ${name}`)) };
    if (module === 'keys' && name === 'base') return { lua: BASE };
    if (module === 'keys' && name === 'meta') return { lua: META };
    if (module === 'keys')
      return { lua: `(${BASE} .. ${literal(format.KEYS[name] ?? this.fail(node, `no key is named ${name}`))})` };
    return module && (module.names.get(`M.${name}`) ?? this.fail(node, `${module.name} exports no ${name}`));
  }
}

function argumentTable(fields, source, start) {
  const entries = Object.entries(fields).map(([name, { kind, isOptional, fields: parts }], offset) => {
    const at = typeof start === 'number' ? start + offset : `${start} + ${offset}`;
    const value = `${source}[${at}]`;
    if (kind === 'list' || kind === 'rows') {
      const [step, item] = parts ? [Object.keys(parts).length, argumentTable(parts, source, 'i')] : [1, `${source}[i]`];
      const loop = `for i = ${at}, #${source}, ${step} do n = n + 1 all[n] = ${item} end`;
      return `${name} = (function(${source}) local all, n = {}, 0 ${loop} return all end)(${source})`;
    }
    const read = { text: value, number: `tonumber(${value})`, flag: `${value} == '1'`, json: `cjson.decode(${value})` }[
      kind
    ];
    return `${name} = ${isOptional ? `(${value} or '') ~= '' and ${read} or nil` : read}`;
  });
  return `{ ${entries.join(', ')} }`;
}

// A nil ends the list, so only those that nothing follows are left as they are.
function replyList(fields, table) {
  const names = Object.keys(fields).map((name) => `${table}.${name}`);
  const values = Object.values(fields).map(({ kind, fields: parts }, at) => {
    const value = kind === 'record' ? `${names[at]} and ${replyList(parts, names[at])}` : names[at];
    return at < names.length - 1 ? `${value} or (${names.slice(at + 1).join(' or ')}) and false` : value;
  });
  return `{ ${values.join(', ')} }`;
}

function returnStatement(fields) {
  const [first, ...rest] = Object.keys(fields).map((name) => `reply.${name}`);
  const startsWithNumber = Object.values(fields)[0]?.kind === 'number' && rest.length > 0;
  return `return ${startsWithNumber ? `not (${rest.join(' or ')}) and ${first} or ` : ''}${replyList(fields, 'reply')}`;
}

/** Refuses an entry that names an argument or a part of its reply that is not declared. */
function checkEntry({ module, node }, { name, keys, args, reply }) {
  const check = (fields, field, at) => field in fields || module.fail(at, `script ${name} does not declare ${field}`);
  for (const child of walk(node)) {
    const member = memberOf(child);
    if (member?.owner === 'args') check({ ...keys, ...args }, member.name, child);
    if (member?.owner === 'reply') check(reply, member.name, child);
  }
  for (const field of node.body.at(-1)?.arguments?.[0]?.fields ?? []) check(reply, field.key.name, field);
}

/** Adds a statement to a set, with all that it rests on, and with whatever its module does as it loads. */
function keep(statement, kept) {
  if (kept.has(statement)) return;
  kept.add(statement);
  const actions = statement.module.body.filter(({ variables }) => variables.length === 0);
  for (const other of [...statement.needs, ...actions]) keep(other, kept);
}

/** Adds a statement to a set if it is hot, with the hot ones that it rests on. */
function keepHot(statement, hot) {
  if (!statement.isHot || hot.has(statement)) return;
  hot.add(statement);
  for (const other of statement.needs) keepHot(other, hot);
}

/** The parts of Lua that find a function by its number. */
function search(functions) {
  if (functions.length <= 1) return functions.flatMap((one) => ['made =', one]);
  const middle = functions.length >> 1;
  const [low, high] = [functions.slice(0, middle), functions.slice(middle)];
  return [`if number < ${high[0].number} then`, ...search(low), 'else', ...search(high), 'end'];
}

/** The parts of Lua that make `F`, for a script that starts from `roots` and reaches the statements in `kept`. */
function functionTable(roots, kept) {
  const hot = new Set();
  for (const root of roots) keepHot(root, hot);
  // A hot variable must be found by its number too, since it may be set to nil.
  const lazy = [...kept].filter((statement) => statement.number && (!hot.has(statement) || isVariable(statement)));
  // Growing a table is slow, so it starts with a place for each hot number.
  const places = 'nil,'.repeat(Math.max(0, ...Array.from(hot, ({ number }) => number)));
  return [
    `F = setmetatable({${places}}, { __index = function(_, number) local made`,
    ...search(lazy.sort((a, b) => a.number - b.number)),
    'F[number] = made return made end })',
    ...[...hot].flatMap((statement) => [`F[${statement.number}] =`, statement]),
  ];
}

class Bundler {
  /** Each after its imports. One that is being read is `undefined`. */
  #modules = new Map();
  #indexes = new Map();
  statements = [];

  constructor(root, folders, format, hotNames) {
    const hot = Object.entries(hotNames).flatMap(([module, all]) => all.split(/\s+/).map((name) => [module, name]));
    Object.assign(this, { root, folders, format, hot, lastNumber: hot.length });
    for (const [module, name] of hot) {
      assert(this.module(module).names.has(name), `the hot name ${name} is not in the Lua module ${module}`);
    }
  }

  module(name) {
    if (this.#modules.has(name)) return this.#modules.get(name) ?? assert.fail(`the Lua module ${name} imports itself`);
    const file = this.folders
      .map((folder) => `${folder}/${name}.lua`)
      .find((path) => existsSync(join(this.root, path)));
    assert(file, `there is no Lua module named ${name}`);
    this.#modules.set(name, undefined);
    const module = new Module(name, file, this);
    this.#modules.delete(name);
    this.#modules.set(name, module);
    return module;
  }

  #function(entry) {
    const [module, name] = entry.split('.');
    return this.module(module).names.get(`M.${name}`)?.needs[0] ?? assert.fail(`there is no Lua function ${entry}`);
  }

  #indexOf(part) {
    if (!this.#indexes.has(part)) {
      const statement = typeof part === 'string' ? [part] : [part.lua, part.module.file, part.node.loc.start.line];
      this.#indexes.set(part, this.statements.push(statement) - 1);
    }
    return this.#indexes.get(part);
  }

  /** Gives the indexes of a script's statements. */
  bundle(script) {
    const isOnTask = !script.keys;
    const entry = this.#function(script.entry);
    const [open, save] = (isOnTask ? [script.migrates ? 'task.refuseNewerFormat' : 'task.open', 'task.save'] : []).map(
      (name) => this.#function(name),
    );
    checkEntry(entry, script);
    const roots = isOnTask ? [open, entry, save] : [entry];
    const kept = new Set();
    for (const root of roots) keep(root, kept);
    const body = [...this.#modules.values()].flatMap((module) =>
      module.body.filter((statement) => kept.has(statement)),
    );

    const parts = [
      `${script.addsWork ? '' : '#!lua flags=allow-oom'}\n-- sheaf:${script.name}`,
      `local ${['call', META, BASE, 'F', ...body.flatMap(({ variables }) => variables)].join(', ')} = redis.call, KEYS[1]`,
      isOnTask ? `${BASE} = ${META}:sub(1, ${-1 - this.format.KEYS.meta.length})` : '',
      ...functionTable(roots, kept),
      ...body,
      // A script on a task is first told whether its connection is new.
      `local args = ${argumentTable(script.args, 'ARGV', isOnTask ? 2 : 1)}`,
      isOnTask
        ? `F[${open.number}](ARGV[1] == '1')`
        : `for name, key in pairs(${argumentTable(script.keys, 'KEYS', 1)}) do args[name] = key end`,
      `local reply = F[${entry.number}](args) or {}`,
      isOnTask ? `F[${save.number}]()` : '',
      returnStatement(script.reply),
    ];
    return parts.map((part) => this.#indexOf(part));
  }
}

/**
 * Gives the text of the module that src/store/lua/bundle.d.ts describes.
 * @param folders Where modules are looked for, from `root`.
 * @param format The exports of src/store/format.ts.
 * @param hotNames As in build/hot-lua.js.
 */
export function bundleLua(root, folders, format, declarations, hotNames) {
  const bundler = new Bundler(root, folders, format, hotNames);
  const scripts = Object.fromEntries(declarations.map((script) => [script.name, bundler.bundle(script)]));
  const statements = bundler.statements.map((statement) => JSON.stringify(statement)).join(',\n');
  return `export const statements = [\n${statements}\n];\nexport const scripts = ${JSON.stringify(scripts)};\n`;
}
