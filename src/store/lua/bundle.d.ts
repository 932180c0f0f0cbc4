// The build writes bundle.js from the Lua files. See scripts/bundle-lua.js.

/** Each top-level statement once, with where it came from. The build's own have no file. */
export const statements: readonly (readonly [lua: string, file?: string, line?: number])[];

/** The statements of each script, by its name. */
export const scripts: Readonly<Record<string, readonly number[]>>;
