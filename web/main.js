// Registers the tab, its settings and its command with ComfyUI.
import { watchRuns } from "./alerts.js";
import { app } from "./comfy.js";
import { loadStrings } from "./i18n.js";
import { SETTINGS } from "./settings.js";
import { makeSafe } from "./swap.js";
import { registerTab } from "./tab.js";

app.registerExtension({
  name: "XPUSafe",
  settings: SETTINGS,
  commands: [{ id: "XPUSafe.MakeSafe", label: "Make this workflow safe", icon: "pi pi-shield", function: makeSafe }],
  async setup() {
    await loadStrings();
    registerTab();
    watchRuns();
  },
});
