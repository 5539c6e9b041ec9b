"""The parts of a page that needs no other file. All text is escaped here."""

from collections.abc import Iterable, Sequence, Set
from html import escape
from typing import TYPE_CHECKING

from trainkit.studies.charts import rendered

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.1rem; margin-top: 2rem; }
pre { white-space: pre-wrap; background: #8882; padding: .6rem; border-radius: 6px; }
.rows { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { text-align: left; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #8884; }
.warning { border-left: 3px solid #d90; padding-left: .7rem; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem;
  margin-top: 1rem; }
svg { width: 100%; height: auto; border-radius: 6px; }
.ranking td:nth-child(5) { min-width: 14rem; white-space: normal; }
h3 { font-size: 1rem; }
.lead { font-size: 1.15rem; }
.beside { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr)); gap: 1rem; }
.matrix td, .matrix th { text-align: right; padding: .3rem .7rem; }
.bars { width: 100%; overflow-wrap: anywhere; }
.bars td:nth-child(2) { width: 4rem; text-align: right; white-space: nowrap; }
.bars td:last-child { width: 40%; }
.bars div { height: .8rem; background: #1f77b4; border-radius: 2px; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(18rem, 100%), 1fr)); gap: .7rem;
  padding: 0; }
.cards li { display: flex; gap: .7rem; padding: .6rem; border: 1px solid #8884; border-radius: 6px; }
.cards div > * { display: block; unicode-bidi: plaintext; }
.cards p { margin: 0 0 .3rem; }
mark { padding: 0 .2rem; border-radius: 3px; background: #28a05a40; color: inherit; }
mark.wrong { background: #dc463240; outline: 1px dashed #dc4632; }
mark small { font-weight: 600; opacity: .75; }
.cards img { width: 7rem; height: 7rem; object-fit: contain; flex: none; }
.stacked td:not(:last-child) { white-space: nowrap; }
@media (max-width: 40rem) {
  table { font-size: .85rem; }
  .stacked tr { display: grid; grid-template-columns: 1.3fr 1.1fr 2.2fr 1.2fr; border-bottom: 1px solid #8884; }
  .stacked :is(td, th) { border: 0; padding-right: .3rem; font-size: .85rem; }
  .stacked td:not(:last-child) { white-space: normal; }
  .stacked td:last-child { grid-column: 1 / -1; padding-top: 0; opacity: .7; }
  .stacked th:last-child { display: none; }
}
summary { cursor: pointer; margin: 1rem 0; }
</style>
"""


def document(title: str, parts: Iterable[str]) -> str:
    return _HEAD + "\n".join([tag("title", title), tag("h1", title), *parts]) + "\n</html>\n"


def tag(name: str, text: str, style: str = "") -> str:
    return f"<{name}{_class(style)}>{escape(text)}</{name}>"


def marked(text: str, spans: Set[tuple[int, int, str]], right: Set[tuple[int, int, str]], shown: slice) -> str:
    """A part of a text, with each span marked and labelled. One that overlaps an earlier one follows it."""
    parts = ["…" * (shown.start > 0)]
    position = shown.start
    for span in sorted(spans):
        start, end, label = span
        if end > shown.start and start < shown.stop:
            style = _class("" if span in right else "wrong")
            parts += [
                escape(text[position:start]),
                f"<mark{style}>{escape(text[start:end])} {tag('small', label)}</mark>",
            ]
            position = max(position, end)
    return "".join([*parts, escape(text[position : shown.stop]), "…" * (len(text) > max(position, shown.stop))])


def warning(text: str) -> str:
    return tag("p", text, "warning")


def table(rows: Sequence[Sequence[str]], style: str = "") -> str:
    """The first row is its heading."""
    lines = ("".join(tag("td" if number else "th", cell) for cell in row) for number, row in enumerate(rows))
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f'<div class="rows" tabindex="0"><table{_class(style)}>\n{body}</table></div>'


def charts(figures: Iterable["Figure"]) -> str:
    images = (rendered(figure, "svg").decode() for figure in figures)
    return f'<div class="charts">{"".join(image[image.index("<svg") :] for image in images)}</div>'


def _class(style: str) -> str:
    return f' class="{style}"' if style else ""
