// One gesture does one thing. The first click of a double click may put another button, or another item, under the second.

const DOUBLE_CLICK = 400; // milliseconds
const SAME_PLACE = 40; // pixels; a finger lands less exactly than a mouse
const CONTROLS = "button, a, summary, label, input";
let last = null; // the last click that was let through to a button

function isRepeat(event) {
  if (!last || event.timeStamp - last.time > DOUBLE_CLICK) return false;
  if (!event.detail) return event.target.closest("button") === last.button; // Enter or Space
  return Math.hypot(event.clientX - last.x, event.clientY - last.y) < SAME_PLACE;
}

addEventListener("click", (event) => {
  const control = event.target.closest(CONTROLS);
  if (!control || control.closest("[data-answers-itself]")) return; // that part of a page says why it ignores a click
  // Buttons are switched off with aria-disabled, because `disabled` would take the focus from them.
  if (isRepeat(event) || control.getAttribute("aria-disabled") === "true") {
    event.preventDefault();
    event.stopPropagation();
  } else if (control.matches("button:not([role=tab])")) {
    last = { button: control, time: event.timeStamp, x: event.clientX, y: event.clientY };
  }
}, true);

addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== " ") last = null;
  else if (event.repeat && event.key === "Enter" && event.target.matches("button, input")) event.preventDefault(); // held down
}, true);
