// Fills the incident form from a log's diagnosis. What a person has typed is never replaced.
(() => {
  const form = document.getElementById("incident");
  const value = (field) => (field.type === "checkbox" ? field.checked : field.value);
  const blank = (field) => ({ checkbox: false, "select-one": "unknown" })[field.type] ?? "";

  // Which fields a log filled in, and which a person set, travel with the form in hidden fields.
  // So they outlast a refused save, and the server fills in nothing that was removed.
  const listed = (list) => new Set(form.elements[list]?.value.split(" ").filter(Boolean));
  function mark(list, field, on) {
    const names = listed(list);
    names[on ? "add" : "delete"](field.name);
    if (form.elements[list]) form.elements[list].value = [...names].join(" ");
    if (list === "filled") field.classList.toggle("filled", on);
  }

  function set(field, content, filled) {
    field[field.type === "checkbox" ? "checked" : "value"] = content;
    mark("filled", field, filled);
  }

  function unfill() {
    for (const field of form.querySelectorAll(".filled")) set(field, blank(field), false);
  }

  for (const name of listed("filled")) form.elements[name]?.classList.add("filled");

  form.addEventListener("input", ({ target }) => {
    mark("filled", target, false);
    mark("typed", target, true);
    // At once, so that a quick save cannot file the last log's node with the next log.
    if (target.name.startsWith("log")) unfill();
  });

  form.addEventListener("click", ({ target }) => {
    if (!target.dataset.now) return;
    const field = document.getElementById(target.dataset.now);
    const timeZone = document.getElementById("zone").textContent;
    // Swedish dates are written year first.
    field.value = new Date().toLocaleString("sv-SE", { timeZone });
    field.dispatchEvent(new Event("input", { bubbles: true }));
  });

  // What the last log filled in must not pass for the person's own view of the next one.
  document.addEventListener("htmx:configRequest", ({ detail }) => {
    for (const field of form.querySelectorAll(".filled")) detail.formData.delete(field.name);
  });

  htmx.onLoad((root) => {
    if (!root.dataset.fill) return;
    unfill();
    for (const [name, content] of Object.entries(JSON.parse(root.dataset.fill))) {
      const field = form.elements[name];
      if (!listed("typed").has(name) && value(field) === blank(field)) set(field, content, true);
    }
  });
})();
