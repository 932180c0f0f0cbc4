-- What Redis gives a script. `require` is resolved by the build (scripts/bundle-lua.js).
std = 'lua51'
read_globals = { 'redis', 'cjson', 'cmsgpack', 'struct' }
max_line_length = 120
