// Refreshes the page in place, and sends what buttons and forms with a data-url ask to the API.
(function () {
  "use strict";

  const REFRESH_EVERY = 3000;
  const live = document.getElementById("chains-live");
  const light = document.getElementById("chains-refresh");
  let newest = 0;
  let pressed = false;
  let shown = live.innerHTML;

  function toast(message, kind) {
    const element = document.createElement("div");
    element.className = `toast text-bg-${kind} border-0`;
    element.setAttribute("role", kind === "danger" ? "alert" : "status");
    const body = element.appendChild(document.createElement("div"));
    body.className = "toast-body";
    body.textContent = message;
    document.getElementById("toast-container").appendChild(element);
    element.addEventListener("hidden.bs.toast", () => element.remove());
    new bootstrap.Toast(element, { delay: kind === "danger" ? 15000 : 5000 }).show();
  }

  function signal(healthy) {
    if (light) {
      light.firstElementChild.className = `status-dot status-dot-${healthy ? "live" : "error"}`;
      light.lastElementChild.textContent = !healthy ? "Out of date" : inUse() ? "Waiting for you" : "Live";
    }
  }

  // A refresh must not take away what someone is typing, selecting or about to click.
  function inUse() {
    const selection = getSelection();
    return pressed
      || live.querySelector("input:focus, select:focus, :focus-visible, [data-edited]") !== null
      || (!selection.isCollapsed && live.contains(selection.anchorNode));
  }

  // An address that was opened with a password in it cannot be fetched as it is.
  function send(path, options) {
    return fetch(location.origin + path, options);
  }

  async function refresh(atOnce) {
    const turn = ++newest;
    try {
      const response = await send(location.pathname + location.search);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const fresh = page.getElementById("chains-live");
      if (fresh && turn === newest && (atOnce || (!inUse() && fresh.innerHTML !== shown))) {
        const offsets = [...live.querySelectorAll(".chains-scroll")].map((each) => each.scrollLeft);
        shown = fresh.innerHTML;
        live.replaceChildren(...fresh.childNodes);
        live.querySelectorAll(".chains-scroll").forEach((each, place) => { each.scrollLeft = offsets[place] || 0; });
      }
      signal(fresh !== null && response.status < 500);
    } catch (error) {
      signal(false);
    }
  }

  async function act(element, button, body) {
    const data = element.dataset;
    if (data.confirm && !confirm(data.confirm)) {
      return;
    }
    const token = document.cookie.match(/(?:^|;\s*)_xsrf=([^;]+)/);
    const headers = { "Content-Type": "application/json", "X-XSRFToken": token ? decodeURIComponent(token[1]) : "" };
    button.disabled = true;
    try {
      const response = await send(data.url, { method: data.method || "POST", headers, body });
      const answer = await response.json();
      if (!response.ok) {
        toast(answer.error, "danger");
      } else if (data.then) {
        location.assign(data.then + ("thenId" in data ? answer.id : ""));
      } else {
        await refresh(true);
        toast(answer.message || data.done, answer.changed === false ? "warning" : "success");
      }
    } catch (error) {
      toast("Flower did not answer. Look at the page again before you repeat this.", "danger");
    } finally {
      button.disabled = false;
    }
  }

  live.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-url]");
    if (button) {
      act(button, button, button.dataset.body || "{}");
    }
  });
  live.addEventListener("submit", (event) => {
    const form = event.target;
    if (form.dataset.url) {
      event.preventDefault();
      act(form, form.querySelector("button"), JSON.stringify(Object.fromEntries(new FormData(form))));
    }
  });
  live.addEventListener("input", (event) => { event.target.dataset.edited = ""; });
  live.addEventListener("change", (event) => {
    if (event.target.matches(".chains-filters select")) {
      event.target.form.submit();
    }
  });
  live.addEventListener("pointerdown", () => { pressed = true; });
  for (const name of ["pointerup", "pointercancel"]) {
    addEventListener(name, () => { pressed = false; });
  }

  async function keepFresh() {
    if (!document.hidden) {
      await refresh(false);
    }
    setTimeout(keepFresh, REFRESH_EVERY);
  }

  if (light) {
    setTimeout(keepFresh, REFRESH_EVERY);
  }
})();
