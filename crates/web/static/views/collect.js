// Starts a collection: where, what and how.

import { act, messageOf } from "../api.js";
import { button, commandLine, facts, fill, h, labelled, muted, notice, prose, searchBox } from "../dom.js";
import { Grid } from "../grid.js";

/** @type {(label: string, name: string, placeholder?: string) => HTMLElement} */
const field = (label, name, placeholder) =>
  labelled(label, h("input", { name, placeholder, spellcheck: "false" }));

/** @type {(label: string, name: string) => HTMLElement} */
const checkbox = (label, name) => labelled(label, h("input", { type: "checkbox", name }));

/** @type {(label: string, name: string, value: string, checked: boolean) => HTMLElement} */
const radio = (label, name, value, checked) =>
  labelled(label, h("input", { type: "radio", name, value, checked }));

/** @type {(title: string, ...children: import("../dom.js").Child[]) => HTMLElement} */
const card = (title, ...children) =>
  h("section", { class: "card", "aria-label": title }, h("h2", {}, title), ...children);

/** @param {Analysis | undefined} analysis */
const knobsOf = (analysis) => `Its knobs: ${analysis?.knobs.join(", ") || "none"}`;

/** @type {(works: boolean, name: string, notes: (string | null | undefined)[]) => HTMLElement} */
function finding(works, name, notes) {
  const verdict = h("span", { class: works ? "good" : "bad" }, works ? "✓ ready" : "✗ unavailable");
  return h(
    "li",
    {},
    h("strong", {}, name),
    verdict,
    ...notes.map((note) => note && h("p", { class: "muted" }, ...prose(note))),
  );
}

/** @param {Actions["doctor"]} answer */
function findingsOf({ findings: { target, machine, analyses, abilities }, command }) {
  const lacking = abilities.filter(({ available, obstacle }) => !available && obstacle);
  return card(
    `Findings for ${target}`,
    facts([
      [
        "Machine",
        `${machine.os}, Linux ${machine.kernel}, ${machine.cpus} × ${machine.cpu_model} (${machine.architecture})`,
      ],
    ]),
    h(
      "ul",
      { class: "findings" },
      ...analyses.map((trial) =>
        finding(trial.ready, trial.analysis, [trial.description, trial.failure, ...trial.notes]),
      ),
      ...lacking.map(({ name, obstacle }) => finding(false, name, [obstacle?.text, obstacle?.remedy])),
    ),
    commandLine(command),
  );
}

/** @param {RunningProcess[]} processes @param {(process: RunningProcess) => void} onPick */
function processList(processes, onPick) {
  let shown = processes;
  const grid = new Grid("Processes", { onSelect: (index) => onPick(shown[index]) });
  const columns = [
    { title: "PID", width: "72px", class: "number" },
    { title: "CPU", width: "56px", class: "number" },
    { title: "User", width: "72px", class: "muted" },
    { title: "Command", width: "minmax(0, 1fr)" },
  ];
  const row = (/** @type {RunningProcess} */ { pid, cpu_percent, user, command, name }) => ({
    cells: [String(pid), `${cpu_percent.toFixed(0)}%`, user, command || name],
  });
  const show = (/** @type {string} */ text) => {
    shown = processes.filter(({ pid, name, command }) =>
      `${pid} ${name} ${command}`.toLowerCase().includes(text.toLowerCase()),
    );
    grid.reset();
    grid.show({
      columns,
      count: shown.length,
      row: (index) => row(shown[index]),
      empty: "No process matches.",
    });
  };
  show("");
  return h("div", { class: "processes" }, searchBox("Search processes", show), grid.element);
}

/** @param {Analysis[]} offered @param {(result: number) => Promise<void>} onStart */
export function collectView(offered, onStart) {
  const form = h("form", { class: "document collect", onsubmit: (event) => event.preventDefault() });
  const [findings, processes, plan, failure] = [h("div"), h("div"), h("div", { class: "plan" }), h("div")];
  const input = (/** @type {string} */ name) =>
    /** @type {HTMLInputElement} */ (form.elements.namedItem(name));
  const values = () => {
    const given = [...form.querySelectorAll("input")].filter(
      ({ name, type, checked }) => name && (type !== "radio" || checked),
    );
    return Object.fromEntries(
      given.map(({ name, type, checked, value }) => [name, type === "checkbox" ? checked : value]),
    );
  };

  /** A button for a slow request, whose outcome fills `place`. @type {(text: string, place: HTMLElement, busy: string, work: () => Promise<Node | null>) => HTMLButtonElement} */
  const slowButton = (text, place, busy, work) => {
    const control = button(text, async () => {
      control.disabled = true;
      fill(place, h("p", { class: "muted", role: "status" }, busy));
      fill(place, await work().catch((error) => notice("error", messageOf(error))));
      control.disabled = false;
      place.scrollIntoView({ block: "nearest" });
    });
    return control;
  };
  const check = slowButton("Check target", findings, "Trying each analysis on the target…", async () =>
    findingsOf(await act("doctor", values())),
  );
  const list = slowButton("List processes", processes, "Asking the target…", async () =>
    processList((await act("processes", values())).findings.processes, ({ pid, needs_sudo }) => {
      input("pid").value = String(pid);
      if (needs_sudo)
        fill(failure, notice("note", "That process belongs to another user, so attaching to it needs sudo."));
      else fill(failure);
      showPlan();
    }),
  );
  const start = slowButton("Start", failure, "", () =>
    act("start", values())
      .then(({ result }) => onStart(result))
      .then(() => null),
  );
  start.classList.add("primary");
  start.type = "submit";

  const subjects = {
    launch: h(
      "div",
      { class: "fields" },
      field("Program and arguments", "program", "./app input.txt"),
      field("Working directory", "cwd"),
      field("Environment", "env", "NAME=VALUE …"),
      checkbox("Copy the program from this machine", "push"),
    ),
    attach: h(
      "div",
      { class: "fields", hidden: true },
      h("div", { class: "group" }, field("Process ID", "pid"), list),
      processes,
      checkbox("Also its running children", "children"),
      checkbox("Allow methods that stop its threads", "intrusive"),
    ),
    system: h(
      "p",
      { class: "muted", hidden: true },
      "Everything that runs on the target. It usually needs sudo.",
    ),
  };

  const knobs = h("p", { class: "muted" }, knobsOf(offered[0]));
  const spans = h("div", { hidden: true }, field("Spans", "spans", "function:handle_request itt:frame …"));

  async function showPlan() {
    const asked = values();
    spans.hidden = asked.analysis !== "latency";
    // Not in the address, since a program's arguments and environment can be secret.
    sessionStorage.setItem("form", JSON.stringify(asked));
    for (const [name, element] of Object.entries(subjects)) element.hidden = name !== asked.subject;
    fill(knobs, knobsOf(offered.find(({ name }) => name === asked.analysis)));
    const shown = await act("plan", asked).then(
      ({ command }) => commandLine(command),
      (error) => muted(`To start, ${messageOf(error)}.`),
    );
    if (JSON.stringify(asked) === JSON.stringify(values())) fill(plan, shown);
  }
  form.addEventListener("input", showPlan);

  const where = card(
    "Where",
    field("Target", "target", "user@host"),
    h(
      "p",
      { class: "muted" },
      "An ssh host, docker:NAME or k8s:POD. Leave it empty for this machine. If ssh or sudo needs a password, it asks in the terminal that runs farprof view.",
    ),
    checkbox("Raise the collector's rights with sudo", "sudo"),
    check,
  );
  const kinds = [
    ["launch", "Launch"],
    ["attach", "Attach"],
    ["system", "Whole system"],
  ].map(([value, text], place) => radio(text, "subject", value, place === 0));
  const what = card(
    "What",
    h("div", { class: "group", role: "radiogroup", "aria-label": "What to profile" }, ...kinds),
    ...Object.values(subjects),
  );
  const analyses = offered.map(({ name, purpose }, place) =>
    h("div", { class: "choice" }, radio(name, "analysis", name, place === 0), muted(purpose)),
  );
  const how = card(
    "How",
    h("div", { class: "fields", role: "radiogroup", "aria-label": "Analysis" }, ...analyses),
    h(
      "div",
      { class: "group" },
      field("Duration in seconds", "duration", "until stopped"),
      field("Samples a second", "frequency", "about 1000"),
    ),
    field("Knobs", "knobs", "NAME=VALUE …"),
    knobs,
    spans,
    checkbox("Start paused", "paused"),
  );
  fill(plan, muted("To start, name a program to launch."));
  fill(
    form,
    h("h1", {}, "Collect a profile"),
    h("div", { class: "setup" }, where, what, how),
    h("div", { class: "card start" }, start, plan),
    failure,
    findings,
  );
  const kept = JSON.parse(sessionStorage.getItem("form") ?? "null");
  for (const field of kept ? form.querySelectorAll("input") : []) {
    if (field.type === "text") field.value = kept[field.name] ?? "";
    else field.checked = kept[field.name] === (field.type === "radio" ? field.value : true);
  }
  if (kept) showPlan();
  return form;
}
