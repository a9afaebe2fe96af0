// Keeps a page current. The server renders everything: this fetches the page again
// and copies over what changed.

const INTERVAL = 2000; // between looks, unless the store is slow
const PATIENCE = 35000; // for one answer

const live = document.querySelector("main");
const pulse = document.getElementById("pulse");
// This is the address as it was opened, so the server takes a notice away once it is untrue.
const address = performance.getEntriesByType("navigation")[0]?.name ?? location.href;

// A page that could not be read says why, so the pulse need not.
let failed = "failed" in live.dataset;

// mirror makes a node like its fresh copy in place, so that focus and selection survive.
function mirror(node, fresh) {
  if (node === pulse || (node.nodeName === "DETAILS" && node.open && fresh.nodeName === "DETAILS")) return;
  if (node.nodeName !== fresh.nodeName || node.dataset?.key !== fresh.dataset?.key) {
    node.replaceWith(fresh);
  } else if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
  } else {
    for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    const [have, want] = [[...node.childNodes], [...fresh.childNodes]];
    want.forEach((child, i) => (have[i] ? mirror(have[i], child) : node.append(child)));
    have.slice(want.length).forEach((child) => child.remove());
  }
}

function report(state, text) {
  pulse.hidden = false;
  pulse.dataset.state = live.dataset.state = state;
  if (pulse.textContent !== text) pulse.textContent = text;
}

async function refresh() {
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || !page.getElementById("pulse")) {
    throw new Error(page.querySelector(".problem h2")?.textContent.toLowerCase() ?? "no answer");
  }
  mirror(live, page.querySelector("main"));
}

async function watch() {
  const started = performance.now();
  if (!document.hidden) {
    try {
      await refresh();
      failed = false;
      report("live", "Live");
    } catch (error) {
      report("stale", failed ? "Not updating" : `Not updating: ${error.message}`);
    }
  }
  // Counting a large backlog is work for the store, so slow answers are asked for less often.
  setTimeout(watch, Math.min(Math.max(INTERVAL, 5 * (performance.now() - started)), 30000));
}

if (!failed) report("live", "Live");
setTimeout(watch, INTERVAL);
