// The dialogs that change things. A refresh of the page does not change what a dialog acts on.

import { call, get } from "./api.js";
import { $, facts, h, render } from "./dom.js";
import { carried, count, keyOf, match, moment, rate } from "./format.js";

const HOURS = { "1 hour": 1, "4 hours": 4, "12 hours": 12, "1 day": 24, "7 days": 168 };
const UNCONFIRMED = "It has yet to reach the switch or the store, so traffic may still pass.";
const dialog = $("dialog");
let fading;

export const refresh = () => document.dispatchEvent(new Event("refresh"));

function notify(text) {
  render($("#notice"), text);
  clearTimeout(fading);
  fading = setTimeout(() => render($("#notice")), 15_000);
}

/** Opens a dialog. `act` makes the change and returns a notice. Without `verb` there is no change. */
function open(title, body, verb, act) {
  const error = h("p", { class: "bad", role: "alert" });
  const submit = verb && h("button", { class: "primary" }, verb);
  const close = h("button", { type: "button", onclick: () => dialog.close() }, verb ? "Cancel" : "Close");
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = true;
    try {
      notify(await act());
      if (form.isConnected) dialog.close();
    } catch (failure) {
      if (form.isConnected && dialog.open) render(error, failure.message);
      else notify(`${title}: ${failure.message}`);
    }
    submit.disabled = false;
    refresh();
  };
  const form = h("form", { onsubmit }, h("h2", { id: "dialog-title" }, title), body, error,
    h("div", { class: "bar foot" }, h("span"), close, submit));
  dialog.replaceChildren(form);
  dialog.showModal();
  return submit;
}

export function openShunt(shunt, operator) {
  const about = facts([
    ["Match", `${shunt.match.proto ?? "ip"} ${match(shunt.match)}`], ["Shunt", keyOf(shunt)],
    ["Domain", shunt.domain], ["Policy", shunt.policy], ["User", shunt.user], ["Path", shunt.path],
    ["Note", shunt.note], ["Since", moment(shunt.installed_at)], ["Rate", rate(shunt.rate)],
    ["Carried", carried(shunt)],
  ]);
  if (!operator) return open(`A ${shunt.action}`, about);
  const reason = h("input", { maxlength: 500, autofocus: true });
  open(`Revoke this ${shunt.action}`, [about, h("label", {}, "Reason (optional)", reason)], "Revoke", async () => {
    const query = { client: shunt.client, reason: reason.value };
    const outcome = await call("DELETE", `shunts/${encodeURIComponent(shunt.id)}`, { query });
    return `Revoked ${keyOf(shunt)}. ${outcome.confirmed ? "" : UNCONFIRMED} ${outcome.warning}`;
  });
}

function describe(preview) {
  const { shunts, standing, unmeasured } = preview;
  return [
    h("strong", {}, `${rate(preview.rate)} will return to the firewall`),
    `, and ${rate(preview.sensor_rate)} to the sensors. This ends ${count(shunts, "shunt")}`,
    standing.length > 0 && `, suspends ${standing.join(", ")}`,
    ", and refuses new bypasses and whitelists.",
    unmeasured > 0 && ` The rates leave out ${count(unmeasured, "shunt")}, not yet measured.`,
    ...preview.warnings.map((warning) => ` ${warning}.`),
  ];
}

export function openHold(first) {
  // The dialog keeps one id, so that a retry makes no second hold.
  const id = `dashboard-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  const target = h("input", { value: first, required: true, autofocus: !first, oninput: look });
  const hours = h("select", {}, Object.entries(HOURS).map(([name, value]) =>
    h("option", { value, selected: value === 4 }, name)));
  const reason = h("input", { maxlength: 500, required: true, autofocus: Boolean(first) });
  const preview = h("p", { id: "preview", role: "status" });
  const submit = open("Hold", [
    h("label", {}, "Target: a prefix, a policy or all", target),
    preview, h("label", {}, "For", hours), h("label", {}, "Reason", reason),
  ], "Hold", async () => {
    const body = { target: target.value, duration: 3600 * hours.value, reason: reason.value };
    const hold = await call("PUT", `holds/${id}`, { body });
    return `Holding ${hold.target} until ${moment(hold.until)}. ${hold.confirmed ? "" : UNCONFIRMED}`;
  });

  /** Shows the preview. The hold cannot be placed until its preview has been shown. */
  async function look() {
    const asked = target.value;
    submit.disabled = true;
    render(preview, asked ? "Measuring…" : "Name a target.");
    await new Promise((resolve) => setTimeout(resolve, 150));
    if (!asked || asked !== target.value) return;
    const answer = await get("holds/preview", { target: asked }).catch((failure) => failure);
    if (asked !== target.value) return;
    submit.disabled = answer instanceof Error;
    render(preview, submit.disabled ? answer.message : describe(answer));
  }
  look();
}

export const openRelease = (hold) =>
  openLifting(hold, "Release this hold", "Its traffic may bypass the firewall again.", "Release",
    `Released the hold on ${hold.target}.`);

export const openUndo = (revoke) =>
  openLifting(revoke, "Undo this revoke", "The shunt comes back only if its client asks for it again.", "Undo",
    `Undid the revoke of ${revoke.target}.`);

function openLifting(hold, title, effect, verb, done) {
  const about = facts([["Target", hold.target], ["Reason", hold.reason], ["By", hold.actor]]);
  open(title, [about, h("p", {}, effect)], verb, async () => {
    await call("DELETE", `holds/${encodeURIComponent(hold.id)}`);
    return done;
  });
}
