// Every GPU found, and the software that drives the one in use.
import { facts, h, section, view } from "../dom.js";
import { joined, known, size } from "../format.js";
import { t } from "../i18n.js";
import { store } from "../store.js";

const gpuRow = ({ name, family, integrated, memory_mb, in_use }) =>
  h(
    "li.row",
    h(
      "div",
      h("p", known(name)),
      h("p.note", joined(family, integrated && t("device.integrated"), memory_mb && size(memory_mb))),
    ),
    in_use && h("span.tag.success", t("device.inUse")),
  );

const selectorValue = (value) => (value == null ? t("device.notSet") : h("code", value === "" ? '""' : value));

export const device = () =>
  view(
    () => store.report && [store.report.gpus, store.report.versions, store.report.selector, store.state?.guard],
    (found) => {
      if (!found) return null;
      const [gpus, versions, selector, guard] = found;
      return section(
        "device",
        gpus.length > 0 && h("ul.list", [...gpus].sort((a, b) => b.in_use - a.in_use).map(gpuRow)),
        facts([
          [t("device.driver"), known(versions.driver)],
          ["PyTorch", known(versions.torch)],
          [t("device.given"), selectorValue(selector.given)],
          [t("device.effective"), selectorValue(selector.effective)],
          [t("device.guard"), known(guard, (why) => t(`device.guardIs.${why}`))],
        ]),
      );
    },
  );
