// A constructed stylesheet works under any Content-Security-Policy of the host page.

export const styles = new CSSStyleSheet();

styles.replaceSync(`
:host {
  --background: var(--toprank-background, light-dark(#fff, #14161f));
  --text: var(--toprank-text, light-dark(#171923, #eceef5));
  --accent: var(--toprank-accent, light-dark(#5143e0, #9d94ff));
  --muted: color-mix(in srgb, var(--text) 64%, var(--background));
  --line: color-mix(in srgb, var(--text) 10%, var(--background));
  --flash: color-mix(in srgb, var(--accent) 22%, var(--background));
  display: block;
  box-sizing: border-box;
  overflow: hidden;
  border: 1px solid var(--line);
  border-radius: 0.9em;
  color-scheme: light dark;
  background: var(--background);
  color: var(--text);
  font-family: Inter, system-ui, sans-serif;
  font-variant-numeric: tabular-nums;
  line-height: 1.3;
}
:host([hidden]) { display: none; }
:host([theme="light"]) { color-scheme: light; }
:host([theme="dark"]) { color-scheme: dark; }
h2, p, ol { margin: 0; padding: 0; }
header {
  display: flex; justify-content: space-between; align-items: end; gap: 1em; padding: 1em 1.1em 0.9em;
}
header > :first-child { min-width: 0; }
header > :last-child { flex: none; text-align: end; }
h2 { font-size: 1.35em; letter-spacing: -0.02em; }
h2, [part="name"] { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
header p, .status { margin-top: 0.2em; color: var(--muted); font-size: 0.8em; }
header b { color: var(--text); }
.status.live { color: light-dark(#0b7a4b, #4fd69c); font-weight: 600; }
.status.live::before {
  content: ""; display: inline-block; width: 0.55em; height: 0.55em; margin-inline-end: 0.4em;
  border-radius: 50%; background: currentColor; vertical-align: 0.08em;
}
ol { display: grid; grid-template-columns: auto auto minmax(0, 1fr) auto; list-style: none; }
li {
  display: grid; grid-column: 1 / -1; grid-template-columns: subgrid; align-items: center; gap: 0.7em;
  height: 2.8em; padding: 0 1.1em; border-top: 1px solid var(--line); background-color: var(--background);
}
li[aria-current] { background-color: color-mix(in srgb, var(--accent) 12%, var(--background)); }
[part="rank"] {
  min-width: 1.7em; border-radius: 0.5em; color: var(--muted); font-weight: 600; line-height: 1.7;
  text-align: center;
}
[data-rank="1"] [part="rank"] { background: #f7cb4d; color: #3d2c00; }
[data-rank="2"] [part="rank"] { background: #ccd2de; color: #252a36; }
[data-rank="3"] [part="rank"] { background: #e8ab7c; color: #42200a; }
[part="name"] { font-weight: 500; }
[part="score"] { font-weight: 700; text-align: end; }
.badge {
  display: grid; place-items: center; width: 2.2em; height: 2.2em; border-radius: 50%; font-size: 0.8em;
  font-weight: 700;
  background: light-dark(oklch(0.93 0.05 var(--hue)), oklch(0.34 0.07 var(--hue)));
  color: light-dark(oklch(0.42 0.13 var(--hue)), oklch(0.88 0.09 var(--hue)));
}
.message { padding: 2.5em 1em; color: var(--muted); text-align: center; }
`);
