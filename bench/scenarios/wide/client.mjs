// For each line of stdin, runs the named operation once per player and prints the last response.

import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [modulePath, board, score, ...players] = process.argv.slice(2);
const { Client } = await import(pathToFileURL(modulePath));
const client = new Client(process.env.TOPRANK_URL, process.env.TOPRANK_KEY);
const operations = {
  rank: (player) => client.entry(board, player),
  write: (player) => client.submit(board, player, Number(score)),
};

await operations.rank(players[0]); // Node loads its HTTP client at the first call.
console.log("ready");
for await (const operation of createInterface(process.stdin)) {
  let response;
  for (const player of players) response = await operations[operation](player);
  console.log(JSON.stringify(response));
}
client.close();
