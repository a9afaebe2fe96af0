// Makes forms behave on every page: one request for each action, filters that match
// the list below them, and long actions that go on by themselves until they are stopped.

const main = document.querySelector("main");

// An action's outcome is told once, and not again after a reload or Back.
const address = new URL(location);
if (address.searchParams.has("done")) {
  for (const name of ["done", "of", "n"]) address.searchParams.delete(name);
  history.replaceState(null, "", address);
}

let sending = false;
let stopping = false;

// After Back, a browser restores what was typed, which the list was never filtered by.
addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  rest();
  for (const form of document.forms) form.reset();
});

// work sends one turn of a long action after another. Each answer has the form for the next.
async function work(form) {
  main.dataset.working = "";
  stopping = false;
  while (form && !stopping) {
    const response = await fetch(form.action, { method: "POST" });
    if (response.redirected) return location.replace(response.url);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    if (!fresh) throw new Error(`status ${response.status}`);
    // The Stop button stays in place, or a click could fall between two of them.
    const [shown, next] = [main, fresh].map((page) => page.querySelector("[data-progress]"));
    if (shown && next && response.ok && !main.querySelector(".problem")) {
      shown.action = next.action;
      for (const part of [".card-head", ".inset"]) shown.querySelector(part)?.replaceWith(next.querySelector(part) ?? "");
    } else {
      main.replaceChildren(...fresh.childNodes);
    }
    form = main.querySelector("[data-progress]");
    // A reload then asks whether to continue from here.
    if (form) history.replaceState(null, "", form.action);
    if (!response.ok) break;
  }
  rest();
}

function rest() {
  sending = false;
  delete main.dataset.working;
}

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  const repeated = sending;
  sending = true;
  if (repeated || "long" in form.dataset) event.preventDefault();
  if (repeated || !("long" in form.dataset)) return;
  main.querySelector(".unanswered")?.remove();
  work(form).catch(() => {
    const note = Object.assign(document.createElement("p"), { className: "warning unanswered", role: "alert" });
    note.textContent = "The dashboard did not answer, so some of the work may be left. Send it again to continue.";
    main.querySelector("form .card-head").after(note);
    rest();
  });
});

addEventListener("click", (event) => {
  if (event.target.matches("[data-stop]")) stopping = true;
});
