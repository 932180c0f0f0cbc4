import { describe, expect, test } from 'vitest';
import { appModule, ask, project, run } from './support.js';

// A dry run must not need Redis.
const nowhere = { url: 'unix:///nowhere/redis.sock' };

const enqueue = (name, flags) => ['enqueue', 'task', name, '--dry-run', ...flags];
async function rowsOf(content, flags = [], name = 'rows.csv') {
  const { requests } = await ask(nowhere, enqueue(name, flags), { cwd: project({ [name]: content }) });
  return requests.map(({ args }) => args[0]);
}

const CLEAN = 'zip,name,note\n00123,Zoë,"1,5 €; ""hi"""\n00124,Al,"two\nlines"\n';
const ROWS = [
  { zip: '00123', name: 'Zoë', note: '1,5 €; "hi"' },
  { zip: '00124', name: 'Al', note: 'two\nlines' },
];
const separatedBy = (delimiter) => CLEAN.replace(/,(?!5)/g, delimiter);
const paddedWith = (space) =>
  'zip,name,note\n_00123_,_"Zoë"_,_"1,5 €; ""hi"""_\n00124_,_Al,"two\nlines"_\n'.replaceAll('_', space);

describe('gives the same requests as a clean file', () => {
  test.each([
    ['a clean file', CLEAN],
    ['a BOM and CRLF', `\ufeff${CLEAN.replaceAll('\n', '\r\n')}`],
    ['CR, and none at the end', CLEAN.trim().replaceAll('\n', '\r')],
    ['semicolons', separatedBy(';')],
    ["Excel's sep= line", `sep=|\n${separatedBy('|')}`],
    ['tabs', separatedBy('\t'), [], 'ROWS.TSV'],
    ['spaces after commas', separatedBy(', ')],
    ['spaces on both sides of commas', separatedBy(' , ')],
    ['padded cells under a plain header', paddedWith(' ')],
    ['cells padded with no-break spaces', paddedWith('\u00a0')],
    ['cells padded with tabs and wide spaces', paddedWith('\t\u3000')],
    ['padding, and a delimiter that is not ASCII', paddedWith('\u00a0').replace(/,(?!5)/g, '¦'), ['--delimiter', '¦']],
    [
      'empty rows and an empty column',
      '\n,,,\nzip,name,note,\n00123,Zoë,"1,5 €; ""hi""",\n,,,\n\n00124,Al,"two\nlines",\n ,,,\n',
    ],
    ['a title that stands apart', `Customers;;\n;;\n${separatedBy(';')}`],
    ['a title, with --header-line', `Customers\n${CLEAN}`, ['--header-line', '2']],
    ['totals, with --last-line', `${CLEAN}Total,,2\n`, ['--last-line', '4']],
    ['no header, with --columns', CLEAN.replace(/.*\n/, ''), ['--columns', 'zip,name,note']],
    ['two files joined', CLEAN.replace('00124', '\ufeffzip,name,note\n00124')],
    ['UTF-16, with --encoding', Buffer.from(`\ufeff${CLEAN}`, 'utf16le'), ['--encoding', 'utf-16le']],
    [
      'Windows text, with --encoding',
      Buffer.from(CLEAN.replace('€', '\x80'), 'latin1'),
      ['--encoding', 'windows-1252'],
    ],
    ['JSON Lines', `\ufeff${ROWS.map((row) => JSON.stringify(row)).join('\r\n\r\n')}`, [], 'rows.txt'],
  ])('%s', async (_, content, flags = [], name = undefined) => {
    expect(await rowsOf(content, flags, name)).toEqual(ROWS);
  });
});

test.each([
  ['a single column', 'name\nAda\n"Doe, J"\nA;B\nBo\n', ['Ada', 'Doe, J', 'A;B', 'Bo'].map((name) => ({ name }))],
  [
    'decimal commas',
    'name;price\nA;1,5\nB;2,5\n',
    [
      { name: 'A', price: '1,5' },
      { name: 'B', price: '2,5' },
    ],
  ],
  ['a quote inside a cell', 'name\tsize\ndisk\t5" wide\n', [{ name: 'disk', size: '5" wide' }]],
  ['a cell that starts with a quoted word', 'name,city\n"Big" Al ,Oslo\n', [{ name: '"Big" Al', city: 'Oslo' }]],
  ['spaces inside quotes', 'a,b,c,d\n"x ",x , " x "\u00a0,"" \n', [{ a: 'x ', b: 'x', c: ' x ', d: '' }]],
  ['quotes inside quotes', 'a,b\n"""x"" ","""x""" \n', [{ a: '"x" ', b: '"x"' }]],
  [
    'a value that is spelt as its column',
    'name\nname\n',
    [{ name: 'name' }],
    ['--columns', 'name', '--first-line', '2'],
  ],
  ['a header alone', 'name,size\n', []],
  ['a column named __proto__', '__proto__,b\nx,y\n', [JSON.parse('{"__proto__":"x","b":"y"}')]],
])('reads %s', async (_, content, rows, flags = []) => {
  expect(await rowsOf(content, flags)).toEqual(rows);
});

test('integers that a double cannot hold keep their digits', async () => {
  const input = '{"id":9007199254740993,"same":-9007199254740993.0,"text":"9007199254740993","n":0.1234567890123456}';
  const { stdout } = await run(nowhere, enqueue('-', ['--id-column', 'id']), { input });
  expect(stdout.split('\n')[0]).toBe(`{"id":"9007199254740993","args":[${input.replace('.0,', ',')}]}`);
});

test("with -A, columns take the schema's spelling, even those that it does not require", async () => {
  const schema = 'z.object({ email: z.email(), firstName: z.string().optional() })';
  const cwd = project({
    'tasks.js': appModule(`import { z } from 'zod';\napp.task('task', { schema: [${schema}] });`),
  });
  const input = 'EMAIL,First Name,Other\nuser1@example.com,Zoë,x\n';
  const { requests } = await ask(nowhere, enqueue('-', ['-A', 'tasks.js', '--id-column', 'Email']), { cwd, input });
  expect(requests).toEqual([
    { id: 'user1@example.com', args: [{ email: 'user1@example.com', firstName: 'Zoë', Other: 'x' }] },
  ]);
});

test("with -A, a title is told from the header by the schema's fields", async () => {
  const schema = 'z.object({ ort: z.string().optional() })';
  const cwd = project({
    'tasks.js': appModule(`import { z } from 'zod';\napp.task('task', { schema: [${schema}] });`),
  });
  const input = 'Liste,März\nVorname,Ort\nAl,Oslo\n';
  expect(await run(nowhere, enqueue('-', ['-A', 'tasks.js']), { cwd, input })).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('add --header-line 2'),
  });
});

test.each([
  [
    'Vorname,Rolle\nAl,user\nBo,customer\n',
    expect.stringContaining('line 1 ("Vorname, Rolle") is taken for the header'),
  ],
  ['Name,Ort\nal,oslo\nBo,Rom\n', ''],
  ['Vorname,Alter\nAl,30\nBo,40\n', ''],
])('the header of %j is accepted, and is named unless something confirms it', async (input, stderr) => {
  expect(await run(nowhere, enqueue('-', []), { input })).toEqual({
    code: 0,
    stdout: expect.stringContaining('Would send 2 requests'),
    stderr,
  });
});

describe('names the cause', () => {
  test.each([
    ['a title', `Customers\n${CLEAN}`, /line 1: "Customers" may be a title.*--header-line 2/],
    ['a title as wide as the table', `Customers,March,Final\n${CLEAN}`, /may be a title.*--header-line 2/],
    ['a title longer than the table', 'One\nTwo\nThree\nFour\nname;city\nAl;Oslo\n', /--header-line 5/],
    ['a title above a single column', 'Customers\nemail\nuser1@example.com\n', /--header-line 2/],
    ['a wide title above words', 'Staff,March,Final\nName,City,Shift\nAl,Oslo,Late\n', /title.*--header-line 2/],
    ['a title above one column of words', 'Staff\nname\nAl\n', /--header-line 2/],
    ['a title above names in lower case', 'Liste;März\nvorname;ort\nAl;Oslo\nBo;Rom\n', /--header-line 2/],
    ['a title above names in capitals', 'Liste;März\nVORNAME;ORT\nAl;Oslo\nBo;Rom\n', /--header-line 2/],
    ['captions above words', 'Liste: alle,Stand: März\nVorname,Ort\nAl,Oslo\n', /--header-line 2/],
    ['a merged title', 'Liste,Liste\nVorname,Ort\nAl,Oslo\n', /--header-line 2/],
    ['a title above the id column', 'Liste,März\nVorname,Ort\nAl,Oslo\n', /--header-line 2/, ['--id-column', 'ort']],
    ['a header repeated in one column', 'name\nAl\nname\nBo\n', /line 3: it repeats.*--columns name --first-line 2/],
    ['no header', 'user1@example.com,Al\nuser2@example.com,Bo\n', /looks like a row.*--columns/],
    ['two delimiters that both fit', 'a,b;c\nd,e;f\n', /--delimiter ',' or --delimiter ';'/],
    ['two columns of one name', 'a,a\n1,2\n', /two columns are named "a"/],
    ['a column with no name', 'a,,c\n1,2,3\n', /line 2: column 2 has a value, but no name/],
    [
      'rows of the wrong width',
      `${CLEAN}\nx,y\nx,y,z,w\n`.replaceAll('\n', '\r\n'),
      /line 6: it has 2 cells.*\n.*line 7: it has 4/,
    ],
    ['a quote that is never closed', `${CLEAN}\n1,"x,y\n2,x,y\n`, /line 6: a quote/],
    ['a quote that swallows a row', `${CLEAN}1,x,"y\n2,x,"y"\n`, /line 5: a quote is out of place/],
    ['a row of units', 'name,mass\n,kg\nAl,70\n', /line 2: .*units.*--first-line 3/],
    ['a row of totals', `${CLEAN}Total,,2\n`, /line 5: .*totals.*--last-line 4/],
    ['another encoding', Buffer.from('name\nAl\nZoë B\n', 'latin1'), /line 3: .*not valid utf-8.*--encoding/],
    ['an empty file', '\n', /is empty/],
    ['a line without end', `a\n${'x'.repeat(9_000_000)}`, /line 2: it is longer than 8 MiB/],
    ['broken JSON', '{"a":1}\n\n{"a":\n{"a":1e999}\n', /line 3: it is not JSON.*\n.*line 4: .*Infinity/],
    ['a JSON array', '[{"a":1},{"a":2}]', /one array/],
    ['a missing id', 'id,n\nx,1\n,2\n', /line 3: its "id" is empty/, ['--id-column', 'id']],
    [
      'an id that comes again with padding',
      'id,n\nx,1\nx\u00a0,3\n',
      /line 3: its id "x" is also/,
      ['--id-column', 'id'],
    ],
    ['an id that comes twice', 'id,n\nx,1\ny,2\nx,3\n', /line 4: its id "x" is also on line 2/, ['--id-column', 'id']],
  ])('%s', async (_, input, message, flags = []) => {
    const refused = await run(nowhere, enqueue('-', flags), { input });
    expect(refused).toEqual({ code: 2, stdout: '', stderr: expect.stringMatching(message) });
  });
});
