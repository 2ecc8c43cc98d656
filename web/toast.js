// ComfyUI's toasts, with an optional action.
import { app } from "./comfy.js";

const LIFE_MS = 8000;
let standing = null;

// `kind` is success, info, warning or error. With an `action` ({ label, onClick }) the toast stays until it is
// closed, or until the next one with an action takes its place.
export function toast(kind, title, description, action) {
  const manager = app.extensionManager.toast;
  if (manager[kind]) {
    manager[kind](title, action ? { id: "xpu-safe", description, action } : { description, duration: LIFE_MS });
    return;
  }
  // Older frontends (1.39 and 1.47, for two) have no action button, so there the whole toast is one.
  const message = { severity: kind === "warning" ? "warn" : kind, summary: title, detail: description };
  if (!action) {
    manager.add({ ...message, life: LIFE_MS });
    return;
  }
  if (standing) manager.remove(standing.message);
  standing = { action, message: { ...message, detail: `${description}\n${action.label} →`, styleClass: "xpu-toast" } };
  manager.add(standing.message);
}

document.addEventListener("click", ({ target }) => {
  if (!target.closest?.(".xpu-toast") || target.closest("button")) return;
  app.extensionManager.toast.remove(standing.message);
  standing.action.onClick();
});
