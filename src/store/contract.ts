// The means to declare a script's arguments and reply once. TypeScript gets its types and its encoding from the
// declaration, and the build makes from it the Lua that gives them the same names there.

declare const TYPE: unique symbol;

/** One argument, or one part of a reply. */
export interface Field<Value = unknown> {
  readonly kind: 'text' | 'number' | 'flag' | 'json' | 'list' | 'record' | 'rows';
  /** It may be `undefined`, which is `nil` in Lua. Optional text cannot be empty. */
  readonly isOptional?: true;
  /** The parts of a record, or of each row. */
  readonly fields?: Fields;
  readonly [TYPE]?: Value;
}

/** Fields by name, in the order in which they are sent. */
export type Fields = Record<string, Field>;

type ValueOf<Declared> = Declared extends Field<infer Value> ? Value : never;
type OptionalNames<Declared> = {
  [Name in keyof Declared]: Declared[Name] extends { isOptional: true } ? Name : never;
}[keyof Declared];

/** The object that some fields describe. */
export type Values<Declared> = {
  [Name in Exclude<keyof Declared, OptionalNames<Declared>>]: ValueOf<Declared[Name]>;
} & {
  [Name in OptionalNames<Declared>]?: ValueOf<Declared[Name]> | undefined;
};

export const text: Field<string> = { kind: 'text' };
/** A whole number. */
export const number: Field<number> = { kind: 'number' };
export const flag: Field<boolean> = { kind: 'flag' };

/** Text that is one of a few words. */
export const oneOf = <Word extends string>(): Field<Word> => ({ kind: 'text' });
/** A value that is sent as JSON. Lua keeps only 14 digits of a number that it writes. */
export const json = <Value>(): Field<Value> => ({ kind: 'json' });
/** Any number of values. Among arguments, it comes last. */
export const list = <Item = string>(): Field<readonly Item[]> => ({ kind: 'list' });
/** A part of a reply that has parts of its own. */
export const record = <Parts extends Fields>(fields: Parts): Field<Values<Parts>> => ({ kind: 'record', fields });
/** Any number of records, as the last argument. */
export const rows = <Parts extends Fields>(fields: Parts): Field<readonly Values<Parts>[]> => ({
  kind: 'rows',
  fields,
});

export function optional<Value>(field: Field<Value>): Field<Value> & { isOptional: true } {
  return { ...field, isOptional: true };
}

/** A Lua function that is called as a script. */
export interface Script<Args extends Fields = Fields, Reply extends Fields = Fields, Keys extends Fields = Fields> {
  /** What Redis's slow log and its traffic show. */
  readonly name: string;
  /** The function, as `module.name`. It is given the keys and the arguments in one table, and returns the reply. */
  readonly entry: string;
  /** The keys of a script that is not about one task. */
  readonly keys?: Keys;
  readonly args: Args;
  readonly reply: Reply;
  /**
   * A full Redis refuses it. Redis decides at the script's first write, so that write must be one that needs memory.
   * Every other script runs regardless, or a full Redis could never drain.
   */
  readonly addsWork?: true;
  /** It runs on a task that is still in an older format. */
  readonly migrates?: true;
}

/** Declares a script. */
export function script<Args extends Fields, Reply extends Fields, Keys extends Fields = Fields>(
  name: string,
  declaration: Omit<Script<Args, Reply, Keys>, 'name'>,
): Script<Args, Reply, Keys> {
  return { name, ...declaration };
}

/** Adds values to a command's arguments, in the order of their fields. Those that are missing at the end are left out. */
export function encode(fields: Fields, values: object, sent: (string | number)[]): (string | number)[] {
  for (let missing = add(fields, values, sent); missing > 0; missing--) sent.pop();
  return sent;
}

/** Gives how many of the last values are missing. */
function add(fields: Fields, values: object, sent: (string | number)[]): number {
  let missing = 0;
  for (const name in fields) {
    const { kind, fields: parts = fields } = fields[name] as Field;
    const value = (values as Record<string, unknown>)[name];
    missing = value === undefined ? missing + 1 : 0;
    if (value === undefined) sent.push('');
    else if (kind === 'flag') sent.push(value ? '1' : '');
    else if (kind === 'json') sent.push(JSON.stringify(value));
    else if (kind === 'list') for (const item of value as string[]) sent.push(item);
    else if (kind === 'rows') for (const row of value as object[]) missing = add(parts, row, sent);
    else sent.push(value as string | number);
  }
  return missing;
}

/** Names the parts of a reply. */
export function decode<Declared extends Fields>(fields: Declared, reply: unknown): Values<Declared> {
  const values: Record<string, unknown> = {};
  // A number that nothing follows comes by itself, which is quicker for both sides.
  const sent = typeof reply === 'number' ? [reply] : (reply as unknown[]);
  let position = 0;
  for (const name in fields) {
    const { kind, fields: parts = fields } = fields[name] as Field;
    const value = sent[position++];
    if (kind === 'flag') values[name] = value === 1;
    else if (value === null || value === undefined) values[name] = undefined;
    else if (kind === 'record') values[name] = decode(parts, value);
    else if (kind === 'json') values[name] = JSON.parse(String(value));
    else values[name] = kind === 'text' ? String(value) : value;
  }
  return values as Values<Declared>;
}

/** Reads a list in which each name is followed by its value. */
export function inPairs(values: readonly string[]): [name: string, value: string][] {
  return Array.from({ length: values.length / 2 }, (_, at) => [values[2 * at] as string, values[2 * at + 1] as string]);
}
