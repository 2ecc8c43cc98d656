// The panel's words, from the `xpuSafe` key of locales/*/main.json, in ComfyUI's language.
import { api, app } from "./comfy.js";

let languages = {};

export async function loadStrings() {
  languages = await api.getCustomNodesI18n();
}

export function language() {
  const chosen = app.extensionManager.setting.get("Comfy.Locale");
  return languages[chosen]?.xpuSafe ? chosen : "en";
}

const lookUp = (code, key) => key.split(".").reduce((table, part) => table?.[part], languages[code]?.xpuSafe);

// The entry for a key, or undefined where there is none.
export const entry = (key) => lookUp(language(), key) ?? lookUp("en", key);

export const fill = (text, values = {}) => text.replace(/\{(\w+)\}/g, (_, name) => values[name]);

export const t = (key, values) => fill(entry(key) ?? key, values);
