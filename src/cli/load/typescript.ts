// Turns one file of TypeScript or JSX into JavaScript, as the options in its tsconfig.json ask.
import { createRequire } from 'node:module';
import type { Options, Output, TransformConfig } from '@swc/core';
import type { TsConfigJson } from 'get-tsconfig';
import { tsconfigOf, typescriptVersionOf } from './tsconfig.js';

type CompilerOptions = TsConfigJson.CompilerOptions;

const require = createRequire(import.meta.url);

/** Gives the JavaScript, which keeps its imports and exports, and its source map. Types are not checked. */
export function compileTypeScript(source: string, filename: string): Output {
  const compilerOptions = tsconfigOf(filename)?.config.compilerOptions;
  const options: Options = {
    filename,
    swcrc: false,
    configFile: false,
    sourceMaps: true,
    inputSourceMap: false,
    isModule: 'unknown',
    jsc: {
      target: 'es2022',
      parser: { syntax: 'typescript', tsx: filename.endsWith('x'), decorators: true },
      keepClassNames: true,
      transform: {
        ...decoratorsFor(compilerOptions ?? {}),
        react: jsxFor(compilerOptions ?? {}),
        useDefineForClassFields: compilerOptions ? definesFields(compilerOptions, filename) : true,
        verbatimModuleSyntax: compilerOptions?.verbatimModuleSyntax ?? false,
      },
    },
  };
  // The compiler is a large native library, which a project of plain JavaScript never loads.
  const { transformSync } = require('@swc/core') as typeof import('@swc/core');
  try {
    return transformSync(source, options);
  } catch (report) {
    throw asSyntaxError(report, filename);
  }
}

function decoratorsFor({ experimentalDecorators, emitDecoratorMetadata = false }: CompilerOptions): TransformConfig {
  if (!experimentalDecorators) return { decoratorVersion: '2023-11' };
  return { legacyDecorator: true, decoratorMetadata: emitDecoratorMetadata };
}

function jsxFor({ jsx, jsxFactory, jsxFragmentFactory, jsxImportSource }: CompilerOptions): TransformConfig['react'] {
  // JSX that tsc would leave to a bundler gets what bundlers use.
  const isClassic = jsx === 'react' || (jsxFactory !== undefined && !jsx?.startsWith('react-jsx'));
  if (isClassic) return { runtime: 'classic', pragma: jsxFactory, pragmaFrag: jsxFragmentFactory };
  return { runtime: 'automatic', importSource: jsxImportSource, development: jsx === 'react-jsxdev' };
}

/** Whether a field with no value is set to undefined, which wipes what a decorator or a parent's constructor gave it. */
function definesFields({ useDefineForClassFields, target }: CompilerOptions, filename: string): boolean {
  if (useDefineForClassFields !== undefined) return useDefineForClassFields;
  if (target !== undefined) return !/^es([356]|201\d|202[01])$/i.test(target);
  // The default target was ES5 until TypeScript 6.
  return (typescriptVersionOf(filename) ?? 6) >= 6;
}

/** Cuts the compiler's report, which draws the lines around the fault, down to its reason and its place. */
function asSyntaxError(report: unknown, filename: string): SyntaxError {
  const text = report instanceof Error ? report.message : String(report);
  const reason = /^\s*[x×] (.*)/m.exec(text)?.[1] ?? text.trim();
  const line = /^\s*(\d+) [|│].*\n\s*[:·]/m.exec(text)?.[1] ?? 1;
  const error = new SyntaxError(reason);
  error.stack = `SyntaxError: ${reason}\n    at ${filename}:${line}:1`;
  return error;
}
