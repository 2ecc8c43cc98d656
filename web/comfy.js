// ComfyUI's own objects. The path is relative, so that it also holds behind a proxy.
export { api } from "../../scripts/api.js";
export { app } from "../../scripts/app.js";
