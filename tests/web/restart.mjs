// Logs each connection change, and submits two scores while the server is down.
// The process exits only if `close` releases every socket and timer.

import { Client } from "../../src/toprank/web/toprank.js";

const client = new Client(process.env.TOPRANK_URL, process.env.TOPRANK_KEY, { retries: 12 });
const pendingSubmissions = [];
let isDone = false;

function onConnection(isConnected) {
  if (isDone) return;
  console.log(isConnected ? "live" : "lost");
  if (!pendingSubmissions.length && !isConnected)
    pendingSubmissions.push(client.submit("arcade", "ana", 1), client.submitLive("arcade", "ana", 2));
}

await new Promise((resolve) => {
  client.subscribe("arcade", { onConnection }, (page) => page.entries[0]?.score >= 3 && resolve());
});
await Promise.all(pendingSubmissions);
console.log(`ana has ${(await client.entry("arcade", "ana")).score}`);
isDone = true;
client.close();
