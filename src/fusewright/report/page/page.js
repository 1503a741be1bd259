function select(number) {
  for (const section of document.querySelectorAll("#details > section")) section.hidden = section.id !== `entry-${number}`;
  for (const mark of document.querySelectorAll("[data-entry]")) mark.classList.toggle("selected", mark.dataset.entry === number);
  for (const edge of document.querySelectorAll("[data-ends]")) edge.classList.toggle("selected", edge.dataset.ends.split(" ").includes(number));
  const dot = document.querySelector("#roofline .selected");
  dot?.parentNode.append(dot); // to the front
}

document.addEventListener("click", (event) => {
  const mark = event.target.closest("[data-entry]");
  if (!mark) return;
  select(mark.dataset.entry);
  if (!mark.closest(".inspector")) {
    document.querySelector(`#graph [data-entry="${mark.dataset.entry}"]`).scrollIntoView({ block: "center", behavior: "smooth" });
  }
});

select(document.querySelector("#details [data-entry]").dataset.entry);
