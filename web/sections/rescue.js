// Work that outlived a failure: rescued latents, and the saved queue.
import { api, app } from "../comfy.js";
import { button, fold, h, section, view } from "../dom.js";
import { joined, moment } from "../format.js";
import { t } from "../i18n.js";
import { get, post } from "../server.js";
import { loadState, store } from "../store.js";
import { toast } from "../toast.js";

const SHOWN = 3;
const EMPTY = { version: 0.4, last_node_id: 0, last_link_id: 0, nodes: [], links: [] };

const routeOf = (name) => `latents/${encodeURIComponent(name)}`;

async function finish(name) {
  // The loader's list of files must hold the new one.
  const [prompt] = await Promise.all([get(`${routeOf(name)}/workflow`), app.refreshComboInNodes()]);
  // loadApiJson overwrites the open graph before it switches tabs, so it is given a new, empty tab to fill.
  await app.loadGraphData(EMPTY, true, true, name.replace(/\.latent$/, ""));
  await app.loadApiJson(prompt, app.extensionManager.workflow.activeWorkflow);
  await app.extensionManager.command.execute("Comfy.Canvas.FitView");
  toast("info", t("rescue.opened"), t("rescue.pressRun"));
}

async function resume() {
  const { problems } = await post(`queue/resume?client_id=${encodeURIComponent(api.clientId)}`);
  await loadState();
  if (problems.length) throw new Error([...new Set(problems)].join("\n"));
}

function discarder(route, message) {
  const discard = async () => {
    if (!(await app.extensionManager.dialog.confirm({ title: t("rescue.discard"), message, type: "delete" }))) return;
    await post(`${route}/discard`);
    await loadState();
  };
  return button(t("rescue.discard"), discard, { glyph: "trash", kind: "icon" });
}

const latentCard = ({ name, time, shape, node_type }) =>
  h(
    "article.card",
    { "data-latent": name },
    h("div", h("h4", t("rescue.latent", { time: moment(time) })), h("p.note", joined(node_type, shape?.join("×")))),
    h(
      "div.buttons",
      button(t("rescue.finish"), () => finish(name), { glyph: "sitemap" }),
      discarder(routeOf(name), t("rescue.discardLatent", { name })),
    ),
  );

const queueCard = ({ count, needs_restart }) =>
  h(
    "article.card",
    h("h4", t("rescue.queue", { count })),
    needs_restart && h("p.muted", t("rescue.restartFirst")),
    h(
      "div.buttons",
      button(t("rescue.resume"), resume, { glyph: "play", disabled: needs_restart }),
      discarder("queue", t("rescue.discardQueue")),
    ),
  );

export const crashSentence = ({ title, node_id }) => t("rescue.crash", { title, id: node_id });

// How many things wait for the user: each latent, and the queue.
export function savedWork() {
  const { latents = [], queue } = store.state?.rescue ?? {};
  return latents.length + (queue?.count ? 1 : 0);
}

export const rescue = () =>
  view(
    () => store.state?.rescue,
    (saved) => {
      if (!saved || !(saved.latents.length || saved.queue.count || saved.crash)) return null;
      const cards = saved.latents.map(latentCard);
      return section(
        "rescue",
        saved.crash && h("p.muted", crashSentence(saved.crash)),
        saved.queue.count > 0 && queueCard(saved.queue),
        cards.slice(0, SHOWN),
        cards.length > SHOWN && fold(t("earlier"), h("div.list", cards.slice(SHOWN))),
      );
    },
  );
