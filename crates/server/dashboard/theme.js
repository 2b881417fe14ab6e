// Light or dark, as chosen last in this browser. It is no module, so that it runs before the page is first drawn.

const { dataset } = document.documentElement;

document.addEventListener("click", (event) => {
  if (event.target.id !== "theme") return;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
});

dataset.theme = localStorage.getItem("theme") ?? "";
