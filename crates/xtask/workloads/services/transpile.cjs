// Transpiles a file with the TypeScript compiler, until it is killed.
const { readFileSync, writeSync } = require("node:fs");
const typescript = require(process.argv[2]);

const source = readFileSync(require.resolve(`${process.argv[2]}/../eslint/lib/linter/linter.js`), "utf8");
for (let round = 0; ; round++) {
  typescript.transpileModule(source, { compilerOptions: { target: "es5" } });
  if (round === 3) writeSync(1, "ready\n");
}
