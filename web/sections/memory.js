// The last minute of the device's memory, and its sensors.
import { facts, h, section, svg, view } from "../dom.js";
import { known, size } from "../format.js";
import { t } from "../i18n.js";
import { HISTORY_MS, store } from "../store.js";

const SENSORS = { temperature_c: " °C", load_percent: "%", power_w: " W" };

function sensor(name, value) {
  const reading = known(value, () => Math.round(value) + SENSORS[name]);
  return h("div", h("p.note", t(`memory.${name}`)), h("p", reading));
}

// ComfyUI's share at the bottom, other programs' on top of it. An unknown stretch stays empty.
function graph(history, { total_mb, budget_mb }) {
  const x = (time) => 100 - (100 * (history.at(-1).time - time)) / HISTORY_MS;
  const y = (mb) => 100 - Math.min(100, (100 * mb) / total_mb);
  const area = (name, level) => {
    const strips = history.slice(1).map((to, index) => {
      const from = history[index];
      if (from[level] == null || to[level] == null) return "";
      return `M${x(from.time)} 100V${y(from[level])}L${x(to.time)} ${y(to[level])}V100Z`;
    });
    return svg(`path.${name}`, { d: strips.join("") });
  };
  return svg(
    "svg.graph",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": t("memory.graph") },
    total_mb && [
      svg("path.grid", { d: "M0 25H100M0 50H100M0 75H100" }),
      area("others", "used_mb"),
      area("comfyui", "comfyui_mb"),
      budget_mb && svg("path.budget", { d: `M0 ${y(budget_mb)}H100` }),
    ],
  );
}

export const memory = () =>
  view(
    () => ({ history: store.history, state: !store.errors.state && store.state }),
    ({ history, state }) => {
      const now = { ...state?.memory, budget_mb: state?.budget_mb };
      const key = (name) => [h(`span.key.${name}`), t(`memory.${name}`)];
      return section(
        "memory",
        h("p.note.caption", h("span", t(`memory.${now.on_gpu === false ? "ram" : "gpu"}`)), size(now.total_mb)),
        graph(history, now),
        facts([
          [key("comfyui"), size(now.comfyui_mb)],
          [key("others"), size(now.others_mb)],
          [key("budget"), size(now.budget_mb)],
        ]),
        h(
          "div.sensors",
          Object.keys(SENSORS).map((name) => sensor(name, now[name])),
        ),
      );
    },
  );
