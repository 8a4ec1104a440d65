// Prints the report on white paper, whatever the theme.
(() => {
  const root = document.documentElement;
  let theme = null;

  function show(name) {
    root.dataset.theme = name;
    document.dispatchEvent(new Event("themechange"));
  }

  document.querySelector("[data-print]").addEventListener("click", () => print());
  addEventListener("beforeprint", () => {
    theme ??= root.dataset.theme;
    // Charts are drawn before the paper's layout is known, so this class gives them its width.
    root.classList.add("printing");
    show("light");
  });
  addEventListener("afterprint", () => {
    root.classList.remove("printing");
    show(theme);
    theme = null;
  });
})();
