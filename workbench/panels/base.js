const ENDED = ["restarting", "autorestarting", "terminating", "dead"];
const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";

// Marks a panel whose kernel has died, restarted or cannot be reached. Its widgets would otherwise look as ever.
function render({ model, el }) {
  const kernel = model.widget_manager?.kernel; // which other front ends than JupyterLab may not offer
  if (!kernel) return;
  const banner = el.appendChild(document.createElement("div"));
  let ended = false;

  function check() {
    ended ||= kernel.isDisposed || ENDED.includes(kernel.status);
    const panel = el.closest(".wb-panel");
    const gone = ended || kernel.connectionStatus !== "connected";
    if (!panel) return;
    panel.inert = gone;
    banner.className = gone ? "wb-gone" : "";
    banner.textContent = !gone
      ? ""
      : ended
        ? "This panel's kernel is gone, so nothing in it is running. Run the cells again."
        : "The kernel cannot be reached, so this panel is out of date.";
  }

  const signals = [kernel.statusChanged, kernel.connectionStatusChanged, kernel.disposed];
  signals.forEach((signal) => signal.connect(check));
  return () => signals.forEach((signal) => signal.disconnect(check));
}

// A reloaded page has forgotten which output a display id stands for, and would save an old picture of the panel.
function initialize({ model }) {
  const { kernel, context } = model.widget_manager ?? {};
  if (!kernel || !context) return;

  function keepPicture(_, { header, content: { transient, data } }) {
    if (header.msg_type !== "update_display_data" || transient?.display_id !== model.get("panel")) return;
    for (const { outputs } of context.model.cells) {
      for (let at = 2; at < (outputs?.length ?? 0); at++) {
        const [widget, picture] = [outputs.get(at - 2).data[WIDGET_VIEW], outputs.get(at).data["image/png"]];
        if (widget?.model_id === transient.display_id && picture && picture !== data["image/png"]) {
          outputs.set(at, { output_type: "display_data", data, metadata: {} });
        }
      }
    }
  }

  kernel.iopubMessage.connect(keepPicture);
  return () => kernel.iopubMessage.disconnect(keepPicture);
}

export default { initialize, render };
