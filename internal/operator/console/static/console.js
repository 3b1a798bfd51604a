// The page asks for three things, each at its own pace, and hands them to its parts.
import { ask } from "./api.js";
import { showChanges } from "./changes.js";
import { showHeader, showFailure } from "./header.js";
import { showHeat } from "./heat.js";
import { showHistory, showNoHistory } from "./history.js";
import { showHosts, showPeers } from "./hosts.js";
import { showPlacement } from "./placement.js";
import { showRanking, showTroubles } from "./shards.js";
import { showSlow, revealTrace } from "./traces.js";
import { showWhy, showNoWhy } from "./why.js";

// poll's promise is kept once the first answer, or failure, is on the page.
async function poll(path, millis, take, fail) {
  try {
    if (!document.hidden) take(await ask(path));
  } catch (error) {
    fail(error);
  }
  setTimeout(poll, document.hidden ? 500 : millis, path, millis, take, fail);
}

function showOverview(o) {
  for (const list of ["hosts", "shards", "changes", "slow"]) o[list] ??= [];
  for (const show of [showHeader, showTroubles, showHosts, showPeers, showHeat, showRanking, showPlacement, showChanges, showSlow]) show(o);
  document.body.className = "live";
}

function showNoOverview(error) {
  showFailure(error);
  document.body.className = "stale";
}

await Promise.all([
  poll("console/overview", 2000, showOverview, showNoOverview),
  poll("console/history", 2000, showHistory, showNoHistory),
  poll("console/why", 5000, showWhy, showNoWhy),
]);
if (location.hash.length > 1) revealTrace();
