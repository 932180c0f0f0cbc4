#!/usr/bin/env node
import { exit, failOnOutputError } from './exit.js';
import { runProgram } from './program.js';

failOnOutputError();
await runProgram(process.argv.slice(2));
await exit();
