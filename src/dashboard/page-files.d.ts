// scripts/build.js writes this module. The page is part of the code, so that a bundled server has it too.

/** The text of the page's files, by file name. */
export const pageFiles: Record<string, string>;
