import { h } from "../../shared/dom.js";
import { Client } from "../../toprank.js";
import { renderError } from "../components/elements.js";
import { renderField, renderForm, renderInput } from "../components/forms.js";

export function renderSignInPage(serverUrl, onSignIn, previousError) {
  const keyInput = renderInput({
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    title: "A key has no spaces or accents.",
  });
  const previousErrorMessage = renderError(previousError);
  const content = [
    h("p.brand", "toprank"),
    h("h1", "Sign in"),
    renderField(
      "Key",
      keyInput,
      "The server shows its admin key once, at its first start, unless TOPRANK_ADMIN_KEY sets it. " +
        "It is kept in this tab only.",
    ),
    previousErrorMessage,
  ];
  async function submit() {
    const key = keyInput.value.trim();
    previousErrorMessage.remove();
    await new Client(serverUrl, key, { retries: 0 }).boards().next();
    onSignIn(key);
  }
  return h("main.sign-in", h("div.card", renderForm(content, h("button.primary", "Sign in"), submit)));
}
