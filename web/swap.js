// "Make this workflow safe": puts the pack's nodes in the place of the stock ones.
import { app } from "./comfy.js";
import { t } from "./i18n.js";
import { toast } from "./toast.js";

const REPLACEMENTS = new Map([
  ["VAEDecode", "XPUSafeVAEDecode"],
  ["VAEDecodeTiled", "XPUSafeVAEDecode"],
  ["VAEEncode", "XPUSafeVAEEncode"],
  ["VAEEncodeTiled", "XPUSafeVAEEncode"],
  ["WanVideoDecode", "XPUSafeWanVideoDecode"],
]);

const SETTLING_FRAMES = 3;

const named = (items, name) => items?.find((item) => item.name === name);
const snapshot = () => JSON.parse(JSON.stringify(app.rootGraph.serialize()));

// Rewrites the saved form of a node. Its id stays, and with it every link, reroute and group.
function retype(savedGraph, node, fresh) {
  const saved = savedGraph.nodes.find(({ id }) => String(id) === String(node.id));
  const blank = fresh.serialize();
  saved.type = fresh.type;
  saved.inputs = blank.inputs.map((input) => named(saved.inputs, input.name) ?? input);
  saved.widgets_values = fresh.widgets?.map((widget) => (named(node.widgets, widget.name) ?? widget).value);
  saved.widgets_values_named = undefined;
  // These three name the pack that the old node came from.
  const { cnr_id, aux_id, ver, ...own } = saved.properties ?? {};
  if (own["Node name for S&R"] === node.type) own["Node name for S&R"] = fresh.type;
  saved.properties = { ...blank.properties, ...own };
  saved.size = [Math.max(saved.size[0], blank.size[0]), blank.size[1]];
  for (const link of savedGraph.links) {
    const [id, slot] = Array.isArray(link) ? [0, 4] : ["id", "target_slot"];
    const index = saved.inputs.findIndex((input) => input.link === link[id]);
    if (index >= 0) link[slot] = index;
  }
}

// A graph and the subgraphs that it uses, at any depth.
const graphsIn = (graph) => [graph, ...graph.nodes.flatMap((node) => (node.subgraph ? graphsIn(node.subgraph) : []))];

function swaps() {
  return [...new Set(graphsIn(app.rootGraph))].flatMap((graph) =>
    graph.nodes
      .filter((node) => REPLACEMENTS.has(node.type))
      .map((node) => ({ graph, node, fresh: window.LiteGraph.createNode(REPLACEMENTS.get(node.type)) })),
  );
}

// The workflow's saved form, with the swaps made.
function swapped(found) {
  // A wire into a tile setting has nowhere to go. ComfyUI cuts it, and so withdraws it from an enclosing subgraph.
  for (const { node, fresh } of found) {
    node.inputs.forEach((input, slot) => {
      if (input.link != null && !named(fresh.inputs, input.name)) node.disconnectInput(slot);
    });
  }
  const workflow = snapshot();
  for (const { graph, node, fresh } of found) {
    const saved = graph.isRootGraph ? workflow : workflow.definitions.subgraphs.find(({ id }) => id === graph.id);
    retype(saved, node, fresh);
  }
  return workflow;
}

// Loads what `edit` returns the way that Redo does, so that one Undo takes it back.
async function asOneStep(edit) {
  const history = app.extensionManager.workflow.activeWorkflow.changeTracker;
  history.beforeChange();
  history.afterChange(); // records the user's last edit, which must not be undone with this one
  history.beforeChange();
  try {
    history.store(); // where the user is looking
    history.redoQueue = [edit()];
    await history.redo();
    // Nodes such as Switch find their types a frame after loading, which must not count as a second step.
    for (let frame = 0; frame < SETTLING_FRAMES; frame++) await new Promise(requestAnimationFrame);
    history.activeState = snapshot();
  } finally {
    history.afterChange();
  }
}

export async function makeSafe() {
  const found = swaps();
  if (!found.length) return toast("info", t("swap.button"), t("swap.nothing"));
  if (found.some(({ fresh }) => !fresh)) return toast("error", t("swap.button"), t("swap.missing"));
  await asOneStep(() => swapped(found));
  toast("success", t("swap.button"), t("swap.done", { count: found.length }));
}
