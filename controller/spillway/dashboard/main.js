// Signs in, polls the controller, and shows its answers.

import { dropToken, get, hasToken, keepToken } from "./api.js";
import { $, render } from "./dom.js";
import { equipment } from "./equipment.js";
import { HOLDS_QUERY, overview, revokes } from "./overview.js";
import { history, searchQuery, showShunts } from "./shunts.js";

const INTERVAL = 2000, STALE = 6000;
let timer, round = 0, heardAt = null;

async function refresh() {
  clearTimeout(timer);
  if (!hasToken()) return;
  const mine = ++round;
  let answers, error;
  try {
    answers = await Promise.all([
      get("whoami"),
      get("status"),
      get("search", searchQuery()),
      get("holds", HOLDS_QUERY),
      // A store that cannot be read must not hide what is live.
      get("history", { state: "ended", limit: 10 }).catch((failure) => ({ failure })),
    ]);
  } catch (failure) {
    error = failure;
  }
  if (mine !== round) return;
  if (error?.status === 401) return signOut("The controller does not know this token.");
  if (error?.status === 403) return signOut("This takes an operator's or a reader's token.");
  if (!document.hidden) timer = setTimeout(refresh, INTERVAL);
  // If rendering fails, the page must show that its content is no longer live.
  try {
    if (!error) show(...answers);
  } catch (failure) {
    reportError((error = failure));
  }
  showLink(error);
}

function show(me, status, found, held, past) {
  const view = { status, found, revokes: held.revokes, now: found.now, operator: me.role === "operator" };
  $("main").hidden = false;
  render($("#identity"), `${me.name} · ${view.operator ? "operator" : "read-only"}`);
  render($("#overview"), overview(view));
  showShunts(view);
  render($("#revokes"), revokes(view));
  render($("#equipment"), equipment(status));
  render($("#history"), history(past));
}

function showLink(error) {
  if (!error) heardAt = new Date();
  const since = heardAt ? ` This is how it stood at ${heardAt.toLocaleString()}.` : "";
  const why = error?.status ? ` (${error.message})` : "";
  document.body.classList.toggle("lost", Boolean(error));
  document.title = error ? "Controller lost · Spillway" : "Spillway";
  render($("#link"), error ? `Lost the controller${why}.${since}` : "Live");
}

/** Marks old content as stale. A hidden tab, a sleeping laptop or a hung controller gives no error. */
function checkAge() {
  if (!heardAt || new Date() - heardAt < STALE || document.body.classList.contains("lost")) return;
  document.body.classList.add("lost");
  render($("#link"), `Waiting for the controller. This is how it stood at ${heardAt.toLocaleString()}.`);
}

function signOut(why = "") {
  round++;
  heardAt = null;
  dropToken();
  $("dialog").close();
  showLink();
  for (const part of ["link", "identity", "overview", "shunts", "revokes", "equipment", "history"]) {
    render($(`#${part}`));
  }
  $("main").hidden = $("#sign-out").hidden = true;
  $("#sign-in").hidden = false;
  render($("#sign-in-error"), why);
  $("#token").focus();
}

function begin() {
  $("#sign-in").hidden = true;
  $("#sign-out").hidden = false;
  refresh();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = $("#theme").value = theme;
  localStorage.setItem("spillway-theme", theme);
}

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  const token = $("#token").value.trim();
  $("#token").value = "";
  if (!/^[ -~]+$/.test(token)) return signOut("A token is printable ASCII, on one line.");
  keepToken(token);
  begin();
};
$("#sign-out").onclick = () => signOut();
$("#theme").onchange = (event) => setTheme(event.target.value);
document.addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", refresh);
document.addEventListener("visibilitychange", checkAge);
setInterval(checkAge, 1000);

setTheme(localStorage.getItem("spillway-theme") ?? "");
if (hasToken()) begin();
else signOut();
