// Hands text to the user: on the clipboard, or as a file.
import { h } from "./dom.js";
import { t } from "./i18n.js";
import { toast } from "./toast.js";

export async function copy(text) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Browsers withhold the clipboard API from a ComfyUI reached over plain HTTP on the local network.
    const [focused, field] = [document.activeElement, h("textarea", text)];
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    focused.focus();
    if (!copied) throw new Error(t("copyRefused"));
  }
  toast("success", t("copied"));
}

export function save(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
