// Runs one command line after another, each as `sheaf` would, so that tests do not pay for loading the command anew.
import { Readable } from 'node:stream';
import { runProgram } from '../../dist/cli/program.js';

const output = { stdout: '', stderr: '' };
for (const name of Object.keys(output)) {
  process[name].write = (text, done) => {
    output[name] += text;
    done?.();
    return true;
  };
}

process.on('disconnect', () => process.exit());
process.on('message', async ({ args, cwd, broker, input }) => {
  process.chdir(cwd);
  process.env.SHEAF_BROKER_URL = broker;
  process.exitCode = 0;
  Object.defineProperty(process, 'stdin', { value: Readable.from([input]), configurable: true });
  Object.assign(output, { stdout: '', stderr: '' });
  await runProgram(args);
  process.removeAllListeners('SIGINT').removeAllListeners('SIGTERM');
  process.send({ code: process.exitCode, ...output });
});
