// Figures as people read them. Null is unknown, never zero.
import { language, t } from "./i18n.js";

export const known = (value, write = String) => (value == null ? t("unknown") : write(value));

export const size = (mb) => known(mb, () => (mb < 1000 ? `${Math.round(mb)} MB` : `${(mb / 1024).toFixed(1)} GB`));

export const duration = (seconds) =>
  known(seconds, () => t("seconds", { seconds: seconds.toFixed(seconds < 1 ? 2 : 1) }));

export function moment(epochSeconds) {
  const date = new Date(epochSeconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(language(), { dateStyle: today ? undefined : "medium", timeStyle: "short" });
}

export const joined = (...parts) => parts.filter(Boolean).join(" · ");
