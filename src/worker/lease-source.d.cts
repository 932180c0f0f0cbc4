// scripts/build.js writes this module.

/** Gives the lease thread and all that it imports as the text of one script. The text is loaded by the first call. */
export function leaseThreadSource(): string;
