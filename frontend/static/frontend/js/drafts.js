// Keeps what is typed into any form with a text area, in this browser, until the server has saved it.
(() => {
  const PREFIX = "trainkeep-draft ";
  const MINE = `${PREFIX}${document.currentScript.dataset.user} `;
  const KEPT_MS = 7 * 86400 * 1000;
  const SAVED = /(?:^|; )trainkeep_saved=([^;]*)/;
  const UNKEPT = ["password", "file", "hidden", "radio"];

  const pathOf = (form) => new URL(form.getAttribute("action") ?? "", location.href).pathname;
  const keyOf = (form) => MINE + decodeURIComponent(pathOf(form));
  const isDrafted = (form) => form?.matches("[method=post]:has(textarea)");
  const property = (field) => (field.type === "checkbox" ? "checked" : "value");
  const read = (key) => JSON.parse(localStorage.getItem(key));
  const drafts = (prefix) => Object.keys(localStorage).filter((key) => key.startsWith(prefix));

  try {
    const saved = SAVED.exec(document.cookie);
    if (saved) localStorage.removeItem(MINE + decodeURIComponent(saved[1]));
    if (saved) document.cookie = "trainkeep_saved=; path=/; max-age=0; samesite=strict";
    for (const key of drafts(PREFIX)) if (read(key).at < Date.now() - KEPT_MS) localStorage.removeItem(key);
  } catch {
    return; // The browser allows no storage.
  }

  document.addEventListener("input", ({ target: field }) => {
    if (!field.id || !isDrafted(field.form) || UNKEPT.includes(field.type)) return;
    const key = keyOf(field.form);
    // With the version that it was typed against, a draft cannot undo a later edit unseen.
    const draft = read(key) ?? { fields: {}, version: field.form.elements.version?.value };
    draft.fields[field.id] = field[property(field)];
    try {
      localStorage.setItem(key, JSON.stringify({ ...draft, at: Date.now() }));
    } catch {
      // A pasted log can be larger than the storage. The other fields are still kept.
    }
  });

  document.addEventListener("submit", ({ target: form }) => {
    if ("signOut" in form.dataset) drafts(MINE).forEach((key) => localStorage.removeItem(key));
  });

  function restore(form) {
    const draft = read(keyOf(form));
    const lost = [...form.elements].filter(
      (field) => draft && field.id in draft.fields && field[property(field)] !== draft.fields[field.id],
    );
    if (!lost.length) return;
    if (draft.version && form.elements.version) form.elements.version.value = draft.version;
    for (const field of lost) {
      field[property(field)] = draft.fields[field.id];
      field.closest("details")?.setAttribute("open", "");
      field.dispatchEvent(new Event("input", { bubbles: true }));
    }
    const notice = Object.assign(document.createElement("div"), { className: "notice info", role: "status" });
    const discard = Object.assign(document.createElement("button"), { type: "button", className: "link" });
    discard.textContent = "Discard it";
    discard.addEventListener("click", () => {
      localStorage.removeItem(keyOf(form));
      form.reset();
      location.reload();
    });
    notice.append("Your unsaved draft is back. ", discard);
    form.prepend(notice);
  }

  htmx.onLoad((root) => [...root.querySelectorAll("form")].filter(isDrafted).forEach(restore));
})();
