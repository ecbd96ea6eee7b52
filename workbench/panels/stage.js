// Shows the kernel's HTML once its pictures are decoded, so that nothing flickers. A game also takes the keyboard.
const COMMANDS = { Enter: "toggle", n: "step", r: "sync", p: "swap" };
const GAME_KEY = /^(Arrow\w+| |\d)$/;

function add(parent, tag, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

function render({ model, el }) {
  const screen = add(el, "div", "");
  const stage = add(screen, "div", "wb-stage");
  let painting = Promise.resolve();

  async function paint(html) {
    if (html !== model.get("value")) return; // a newer one is waiting
    const next = Object.assign(document.createElement("div"), { innerHTML: html }); // escaped by the kernel
    await Promise.allSettled([...next.querySelectorAll("img")].map((image) => image.decode()));
    stage.replaceChildren(...next.childNodes);
  }

  function changed() {
    const html = model.get("value");
    painting = painting.then(() => paint(html));
  }

  model.on("change:value", changed);
  changed();
  if (model.get("receipt") !== undefined) return play(model, screen, () => painting);
}

// The kernel waits whenever it is too far ahead of the receipts from here, so that no frames pile up.
// Asking for each frame would cost more: JupyterLab redraws its kernel indicators for every message that it sends.
function play(model, screen, painted) {
  Object.assign(screen, { className: "wb-screen", tabIndex: 0, role: "application", ariaLabel: "The game and the dream" });
  screen.dataset.lmSuppressShortcuts = "true";
  const footer = add(screen, "div", "wb-note");
  add(footer, "span", "wb-unfocused", "Click here to play with the keyboard.");
  add(footer, "span", "wb-focused", "The keyboard is yours. Escape gives it back.");
  const rate = add(footer, "span", "wb-rate");
  const held = new Set();
  const send = (command, more) => model.send({ command, keys: [...held], ...more });
  let last = null;

  model.on("change:receipt", async () => {
    const frame = model.get("receipt");
    await painted();
    if (document.hidden) return;
    send("painted", { frame });
    const time = performance.now();
    if (last) rate.textContent = ` ${((1000 * (frame - last.frame)) / (time - last.time)).toFixed(0)} frames a second.`;
    last = { frame, time };
  });
  model.on("change:running", () => {
    last = null;
    if (model.get("running")) screen.focus({ preventScroll: true });
  });
  screen.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.key === "Tab") return;
    event.preventDefault();
    event.stopPropagation();
    const command = COMMANDS[event.key] ?? COMMANDS[event.key.toLowerCase()];
    if (event.key === "Escape") screen.blur();
    else if (command && !event.repeat) send(command);
    else if (GAME_KEY.test(event.key) && !held.has(event.key)) {
      held.add(event.key);
      send("keys");
    }
  });
  screen.addEventListener("keyup", (event) => held.delete(event.key) && send("keys"));
  screen.addEventListener("blur", () => {
    held.clear();
    send("keys");
  });
  screen.addEventListener("click", () => send("start"));
  if (model.get("running")) send("pause"); // the page was reloaded in mid-game

  // A click on one of the panel's controls would take the keyboard, and R or A would then edit the notebook.
  function keepKeyboard({ type, target, detail }) {
    if (!screen.closest(".wb-panel")?.contains(target)) return;
    const isDone = target.closest("select") ? type === "change" : detail && !target.isContentEditable;
    if (isDone) screen.focus({ preventScroll: true });
  }

  const events = ["click", "change"];
  events.forEach((type) => document.addEventListener(type, keepKeyboard));
  return () => events.forEach((type) => document.removeEventListener(type, keepKeyboard));
}

export default { render };
