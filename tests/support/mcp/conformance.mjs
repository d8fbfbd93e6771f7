// Usage: node conformance.mjs SUITE HOST PORT PATH FOLDER
// Runs the whole suite by way of localhost, since one of its scenarios refuses any other name.
import { spawn } from "node:child_process";
import net from "node:net";

const [suite, host, port, path, folder] = process.argv.slice(2);
const forwarder = net.createServer({ noDelay: true }, (near) => {
  const far = net.connect({ host, port: Number(port), noDelay: true });
  near.on("error", () => far.destroy()).pipe(far).on("error", () => near.destroy()).pipe(near);
});
forwarder.listen(0, "127.0.0.1", () => {
  const url = `http://127.0.0.1:${forwarder.address().port}${path}`;
  const words = [suite, "server", "--url", url, "--suite", "all", "--output-dir", folder];
  spawn(process.execPath, words, { stdio: "inherit" }).on("exit", () => process.exit());
});
