import { Client } from "http://127.0.0.1:8080/toprank.js";
import "http://127.0.0.1:8080/toprank-board.js";

const CATCHES_PER_ROUND = 5;

const client = new Client("http://127.0.0.1:8080");
const form = document.querySelector("form");
const status = document.querySelector("[role=status]");
const dot = document.querySelector("#dot");

/** Resolves to the duration of the round in seconds. */
async function playRound() {
  const startedAtMs = performance.now();
  dot.hidden = false;
  for (let remainingCount = CATCHES_PER_ROUND; remainingCount > 0; remainingCount--) {
    status.textContent = `${remainingCount} to go`;
    Object.assign(dot.style, { left: `${Math.random() * 85}%`, top: `${Math.random() * 80}%` });
    await new Promise((resolve) => dot.addEventListener("click", resolve, { once: true }));
  }
  dot.hidden = true;
  return (performance.now() - startedAtMs) / 1000;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  form.play.disabled = true;
  try {
    // The guest is saved in localStorage, so this browser is the same player next time.
    const { player } = await client.signInAsGuest({ name: form.nickname.value });
    document.querySelector("toprank-board").setAttribute("player", player);
    const seconds = await playRound();
    const { rank, total } = (await client.submit("dots", player, seconds)).standings.daily;
    status.textContent = `${seconds.toFixed(3)} seconds. You are number ${rank} of ${total} today.`;
  } catch (error) {
    status.textContent = error.message;
  } finally {
    form.play.disabled = false;
  }
});
