// Readies a fresh clone: the dependencies, a Redis and dist/. It writes only to standard error, so that the output of
// the script that follows it can be piped. This file keeps to syntax that an old Node can read, so as to refuse it.
const [major, minor] = process.versions.node.split('.').map(Number);

function fail(message) {
  console.error(`setup: ${message}`);
  process.exit(1);
}

if (!((major === 20 && minor >= 19) || (major === 22 && minor >= 12) || major > 22)) {
  fail(`Sheaf needs Node 20.19 or a later 20, or 22.12 or later, and this is Node ${process.versions.node}.`);
}

import('./setup/steps.js').then((steps) => steps.setUp()).catch((error) => fail(error.message));
