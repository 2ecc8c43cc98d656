// The toasts and the badge. They follow ComfyUI's own events, and so need no polling while the tab is closed.
import { api } from "./comfy.js";
import { t } from "./i18n.js";
import { isProblem, worded } from "./sections/finding.js";
import { crashSentence, savedWork } from "./sections/rescue.js";
import { allFindings } from "./sections/verdict.js";
import { post } from "./server.js";
import { loadReport, loadState, store, subscribe } from "./store.js";
import { reveal, setBadge } from "./tab.js";
import { toast } from "./toast.js";

const reload = () => Promise.all([loadState(), loadReport()]);
const toRescue = () => ({ label: t("alerts.show"), onClick: () => reveal('[data-section="rescue"]') });

async function explainFailure({ detail: { exception_type, exception_message, traceback } }) {
  const log = [...(traceback ?? []), `${exception_type}: ${exception_message}`].join("\n");
  const [explained] = await Promise.all([post("explain", log).catch(() => null), reload()]);
  const finding = explained?.findings.find(isProblem);
  const rescued = store.state?.rescue?.latents.some(({ name }) => exception_message.includes(name));
  if (finding) {
    const onClick = () => reveal(`[data-finding="${CSS.escape(finding.id)}"]`);
    const description = t(rescued ? "alerts.knownAndSafe" : "alerts.known");
    toast("error", worded(finding).title, description, { label: t("alerts.explain"), onClick });
  } else if (rescued) {
    toast("info", t("alerts.safe"), t("alerts.rescued"), toRescue());
  }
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
  api.addEventListener("execution_success", reload);
  api.addEventListener("reconnected", offerSavedWork);
  offerSavedWork();
}
