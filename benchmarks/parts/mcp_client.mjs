// Usage: node mcp_client.mjs NODE_MODULES CALLS WAYS
// WAYS is JSON: by name, a URL or a command. Prints, by name, the seconds that each `echo` call took.
import { createRequire } from "node:module";

const [modules, calls, ways] = process.argv.slice(2);
const load = (name) => createRequire(`${modules}/`)(`@modelcontextprotocol/sdk/client/${name}.js`);

const clients = {};
for (const [name, way] of Object.entries(JSON.parse(ways))) {
  const transport = Array.isArray(way)
    ? new (load("stdio").StdioClientTransport)({ command: way[0], args: way.slice(1), stderr: "ignore" })
    : new (load("streamableHttp").StreamableHTTPClientTransport)(new URL(way));
  clients[name] = new (load("index").Client)({ name: "benchmark", version: "1" });
  await clients[name].connect(transport, { timeout: 300_000 });
}

// The ways take turns, so that each meets the same load. The first half only warms up.
const samples = Object.fromEntries(Object.keys(clients).map((name) => [name, []]));
for (let round = 0; round < (2 * calls) / 10; round++) {
  for (const [name, client] of Object.entries(clients)) {
    for (let call = 0; call < 10; call++) {
      const began = performance.now();
      const result = await client.callTool({ name: "echo", arguments: { message: `call ${call}` } });
      samples[name].push((performance.now() - began) / 1000);
      if (result.content[0].text !== `Echo: call ${call}`) throw new Error(JSON.stringify(result));
    }
  }
}
for (const [name, client] of Object.entries(clients)) {
  samples[name] = samples[name].slice(calls);
  await client.close();
}
console.log(JSON.stringify(samples));
