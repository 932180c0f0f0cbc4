#!/usr/bin/env node
import { CommanderError } from 'commander';
import { EXIT, exit, failOnOutputError, reportFailure } from './exit.js';
import { createProgram } from './program.js';

failOnOutputError();
try {
  await createProgram().parseAsync();
} catch (error) {
  // Commander has already printed its own errors, and its help.
  const code = error instanceof CommanderError ? error.exitCode && EXIT.badInput : reportFailure(error);
  if (code !== EXIT.done) process.exitCode = code;
}
await exit();
