// Small behaviours that every page shares, attached by data attributes.
(() => {
  function on(type, selector, handle) {
    document.addEventListener(type, (event) => {
      const element = event.target.closest?.(selector);
      if (element) handle(element, event);
    });
  }

  on("click", "[data-menu]", (button) => {
    button.ariaExpanded = String(button.ariaExpanded !== "true");
  });

  on("click", "[data-copy]", async (button) => {
    const text = button.previousElementSibling;
    getSelection().selectAllChildren(text);
    // The clipboard API exists only under HTTPS or on localhost, and may be denied.
    const copied = await (navigator.clipboard?.writeText(text.textContent) ?? Promise.reject())
      .then(() => true, () => document.execCommand("copy"));
    button.textContent = copied ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });

  on("click", ".term", (term) => {
    const box = document.getElementById("explanation");
    const place = term.getBoundingClientRect();
    box.textContent = term.title;
    box.style.left = "0";
    box.showPopover();
    const fitsBelow = place.bottom + box.offsetHeight + 12 < innerHeight;
    box.style.left = `${Math.max(8, Math.min(place.left, innerWidth - box.offsetWidth - 16))}px`;
    box.style.top = `${fitsBelow ? place.bottom + 6 : place.top - box.offsetHeight - 6}px`;
  });

  on("submit", "form[data-confirm]", (form, event) => {
    if (form.dataset.confirm && !confirm(form.dataset.confirm)) event.preventDefault();
  });

  // A second tap would cancel the first one's answer, which may show a secret only once.
  on("submit", "form[method=post]", (form, event) => {
    if (event.defaultPrevented) return;
    if (event.timeStamp < form.sentAt + 2000) event.preventDefault();
    else form.sentAt = event.timeStamp;
  });

  // Leaves empty filters out of the URL, which people paste into chats.
  on("formdata", "form[data-filters]", (form, { formData }) => {
    for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
  });

  on("keydown", "textarea", (field, event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) field.form.requestSubmit();
  });

  // Shows under a time field how the server reads it.
  on("input", "[data-time-preview]", (field) => {
    clearTimeout(field.previewTimer);
    field.previewTimer = setTimeout(() => previewTime(field), 300);
  });

  async function previewTime(field) {
    const text = field.value;
    const query = new URLSearchParams({ text, ...("until" in field.dataset && { until: 1 }) });
    const answer = await fetch(`${field.dataset.timePreview}?${query}`)
      .then((response) => response.json())
      .catch(() => ({ valid: true, message: "" }));
    if (field.value !== text) return;
    let preview = field.parentElement.querySelector("output");
    if (!preview) field.after((preview = document.createElement("output")));
    document.getElementById(`${field.id}_error`)?.replaceChildren();
    preview.className = answer.valid ? "hint" : "problem";
    preview.textContent = answer.message;
  }

  // The keyboard can scroll a region only if it can reach it.
  const scrollers = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      if (target.scrollWidth > target.clientWidth || target.scrollHeight > target.clientHeight) {
        target.tabIndex = 0;
      }
    }
  });
  htmx.onLoad((root) => root.querySelectorAll(".scroll").forEach((box) => scrollers.observe(box)));

  document.querySelector("[aria-invalid=true]")?.focus();
})();
