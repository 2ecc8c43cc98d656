// Explains a log that the user pastes, drops or picks.
import { button, h, section, view } from "../dom.js";
import { t } from "../i18n.js";
import { post } from "../server.js";
import { changed, store } from "../store.js";
import { findingCard } from "./finding.js";

// A text field takes seconds to lay out a log longer than this, so such a paste skips the field.
const FIELD_LIMIT = 100_000;

let outcome = null;
let output;

// `log` is a string or a File, whose bytes go to the server undecoded.
export async function explain(log) {
  const pending = { note: t("explain.reading") };
  outcome = pending;
  changed();
  const body = new Blob([log]).slice(0, (store.state?.log_limit ?? Infinity) + 1); // enough to be refused
  const result = await post("explain", body).catch((error) => ({ note: error.message }));
  if (outcome !== pending) return;
  outcome = result;
  changed();
  output?.firstElementChild?.scrollIntoView({ block: "nearest" });
}

export function explainer() {
  const field = h("textarea", {
    rows: 3,
    spellcheck: "false",
    placeholder: t("explain.placeholder"),
    "aria-label": t("explain.placeholder"),
    onpaste(event) {
      const text = event.clipboardData.getData("text/plain");
      if (text.length <= FIELD_LIMIT) return setTimeout(() => explain(field.value));
      event.preventDefault();
      field.value = "";
      explain(text);
    },
  });
  const picker = h("input", {
    type: "file",
    hidden: true,
    async onchange() {
      await explain(picker.files[0]);
      picker.value = "";
    },
  });
  const answer = view(
    () => outcome,
    (shown) => shown?.findings?.map(findingCard) ?? (shown && h("p.muted", shown.note)),
  );
  output = answer();
  output.setAttribute("aria-live", "polite");
  const element = section(
    "explain",
    field,
    picker,
    h(
      "div.buttons",
      button(t("explain.button"), () => explain(field.value), { glyph: "search" }),
      button(t("explain.pick"), () => picker.click(), { glyph: "folder-open" }),
    ),
    output,
  );
  return () => answer() && element;
}
