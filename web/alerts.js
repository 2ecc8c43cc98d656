// The toasts and the badge. They follow ComfyUI's own events, and so need no polling while the tab is closed.
import { api } from "./comfy.js";
import { t } from "./i18n.js";
import { explain } from "./sections/explain.js";
import { isProblem, worded } from "./sections/finding.js";
import { crashSentence, savedWork } from "./sections/rescue.js";
import { allFindings } from "./sections/verdict.js";
import { post } from "./server.js";
import { loadReport, loadState, pause, store, subscribe } from "./store.js";
import { reveal, setBadge } from "./tab.js";
import { toast } from "./toast.js";

const toRescue = () => ({ label: t("alerts.show"), onClick: () => reveal('[data-section="rescue"]') });

// ComfyUI announces a job's end before it files the job in its history, which is what the report reads.
async function reloadAfter({ prompt_id }) {
  const reply = () => api.fetchApi(`/history/${prompt_id}`).then((answer) => answer.json());
  for (let tries = 0; tries < 20 && !(await reply())[prompt_id]; tries++) await pause(100);
  await Promise.all([loadState(), loadReport()]);
}

async function explainFailure({ detail }) {
  const { exception_type, exception_message, traceback = [] } = detail;
  const log = `Traceback (most recent call last):\n${traceback.join("")}${exception_type}: ${exception_message}`;
  const [explained] = await Promise.all([post("explain", log).catch(() => null), reloadAfter(detail)]);
  const onIntel = store.report?.verdict !== "no-intel-gpu";
  const finding = onIntel && explained?.findings.find(({ severity }) => severity === "error");
  const rescued = store.state?.rescue?.latents.some(({ name }) => exception_message.includes(name));
  if (finding) {
    const onClick = async () => {
      await loadReport();
      // The report drops the finding as soon as a later job ends well.
      if (!allFindings().some(({ id }) => id === finding.id)) await explain(log);
      reveal(`[data-finding="${CSS.escape(finding.id)}"]`);
    };
    const description = t(rescued ? "alerts.knownAndSafe" : "alerts.known");
    toast("error", worded(finding).title, description, { label: t("alerts.explain"), onClick });
  } else if (rescued) {
    toast("info", t("alerts.safe"), t("alerts.rescued"), toRescue());
  }
}

let startedAt = Infinity;

// With ComfyUI's own decode node, the cause of a black picture is easy to miss.
async function afterSuccess({ detail }) {
  const since = startedAt / 1000;
  await reloadAfter(detail);
  const event = store.state?.events.find(({ kind, time }) => kind === "bad-latent" && time >= since);
  if (event) toast("warning", t("alerts.black"), event.message);
}

let offered;

// After a start of the server or the page: tell of a crash, and offer the saved queue.
async function offerSavedWork() {
  loadReport();
  await loadState();
  const { crash, queue } = store.state?.rescue ?? {};
  const waiting = queue?.count > 0 && !queue.needs_restart;
  const lines = [crash && crashSentence(crash), waiting && t("rescue.queue", { count: queue.count })];
  const description = lines.filter(Boolean).join("\n");
  const news = description + crash?.time;
  if (description && news !== offered) toast("warning", t("alerts.interrupted"), description, toRescue());
  offered = news;
}

export function watchRuns() {
  subscribe(() => setBadge(allFindings().filter(isProblem).length + savedWork()));
  api.addEventListener("execution_error", explainFailure);
  api.addEventListener("execution_success", afterSuccess);
  api.addEventListener("execution_start", ({ detail }) => {
    startedAt = detail.timestamp;
  });
  api.addEventListener("reconnected", offerSavedWork);
  offerSavedWork();
}
