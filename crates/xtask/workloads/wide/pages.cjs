// Renders, packs and parses made-up pages, as a web service would.
const zlib = require("node:zlib");

const rows = Array.from({ length: 2000 }, (_, id) => ({ id, title: `<item ${(id * 7919) % 1000}>` }));
let total = 0;
for (let page = 0; page < 1200; page++) {
  const sorted = JSON.parse(JSON.stringify(rows)).sort((a, b) => a.title.localeCompare(b.title));
  const html = sorted.map((row) => `<li id="${row.id}">${row.title.replace(/[<>]/g, "_")}</li>`).join("");
  total += zlib.gzipSync(html).length;
}
console.log(total);
