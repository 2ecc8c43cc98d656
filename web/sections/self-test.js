// Runs the self-test, and shows what it measured.
import { button, facts, fold, h, section, view } from "../dom.js";
import { duration } from "../format.js";
import { t } from "../i18n.js";
import { post } from "../server.js";
import { loadReport, loadState, store } from "../store.js";

const order = (route) => async () => {
  await post(route);
  await Promise.all([loadState(), loadReport()]);
};

const checkRow = ({ name, status, detail }) =>
  h(
    "li.row",
    h("div", h("p", name), detail && h("p.note", detail)),
    h(`span.tag.${{ pass: "success", skipped: "info" }[status] ?? "error"}`, t(`selfTest.status.${status}`)),
  );

function results({ checks, decode, sampling }) {
  const passed = checks.filter(({ status }) => status === "pass").length;
  return [
    fold(t("selfTest.passed", { passed, total: checks.length }), h("ul.list", checks.map(checkRow))),
    decode &&
      facts([
        [t("selfTest.stock"), duration(decode.stock_seconds)],
        [t("selfTest.safe"), duration(decode.safe_seconds)],
      ]),
    sampling && facts([[t("selfTest.sampling"), t("selfTest.ratio", { ratio: sampling.ratio })]]),
  ];
}

const progress = ({ done, total, current }) => [
  button(t("selfTest.cancel"), order("self-test/cancel"), { glyph: "times" }),
  h("progress", { "aria-label": t("selfTest.title"), ...(total ? { value: done, max: total } : {}) }),
  h("p.note.caption", h("span", current), total > 0 && `${done}/${total}`),
];

export const selfTest = () =>
  view(
    () => [store.state?.self_test, store.state?.busy, store.report?.self_test, store.report?.rules],
    ([status, busy, result, rules]) =>
      section(
        "selfTest",
        status?.state === "running"
          ? progress(status)
          : [
              button(t("selfTest.run"), order("self-test/start"), { glyph: "play", disabled: Boolean(busy) }),
              h("p.note", t(busy ? "selfTest.busy" : "selfTest.hint")),
              status?.state === "cancelled" && h("p.muted", t("selfTest.cancelled")),
              result && results(result),
            ],
        rules?.length > 0 &&
          h(
            "div.card",
            h("h4", t("selfTest.rules")),
            rules.map((rule) => h("p.muted", rule)),
            button(t("selfTest.reset"), order("rules/reset"), { glyph: "undo" }),
          ),
      ),
  );
