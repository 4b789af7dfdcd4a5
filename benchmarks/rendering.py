"""Results as tables for the terminal, and as the tables and the chart of the pages."""

import re
import statistics
from pathlib import Path
from xml.sax.saxutils import escape

from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.calm import MOST_STOLEN
from benchmarks.catalog import MAIN, ROWS, SUITES
from benchmarks.results import reaches
from benchmarks.rig import US

_TARGETS = ("work", "measure", "result", "must reach", "aim", "met")
_FIGURES = ("work", "measure", "of", "median", "range", "repeats")
_GROWTH = ("work", "measure", "smaller", "ten times that", "ratio")


def _number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def _amount(value, unit):
    return f"{_number(value)}{'' if unit[:1] in ('', '/', 'x') else ' '}{unit}"


def _median(figure):
    return statistics.median(figure["values"])


def _headed(heading, lines):
    return [("" if place else heading, *line) for place, line in enumerate(lines)]


def _target_lines(name, row):
    lines = []
    for target in row["targets"]:
        unit, aim = target["unit"], target["aim"]
        short = "x" if unit.startswith("x") else unit
        must = f"{'at least' if target['higher'] else 'at most'} {_amount(target['must'], short)}"
        met = "NO" if not reaches(target, "must") else "yes, aim too" if aim and reaches(target, "aim") else "yes"
        lines.append((target["what"], _amount(target["value"], unit), must, _amount(aim, short) if aim else "", met))
    return _headed(ROWS[name].title, lines)


def _figure_lines(name, row):
    lines, order = [], [figure["what"] for figure in row["figures"]]
    for figure in sorted(row["figures"], key=lambda each: ("memory" in each["what"], order.index(each["what"]))):
        values, note = figure["values"], figure["note"] and f" ({figure['note']})"
        spread = f"{_number(min(values))} to {_number(max(values))}" if min(values) != max(values) else ""
        median = _amount(_median(figure), figure["unit"]) + note
        lines.append((figure["what"], figure["side"], median, spread, str(len(values))))
    return _headed(f"{ROWS[name].title}: {row['size']}", lines)


def _growth_lines(name, results):
    base, _, suffix = name.rpartition("-")
    if base not in results:
        return []
    small, large = (results[each] for each in ((name, base) if suffix == "tenth" else (base, name)))
    before = {figure["what"]: _median(figure) for figure in small["figures"] if figure["side"] == US}
    lines = []
    for figure in large["figures"]:
        if figure["side"] == US and (old := before.get(figure["what"])):
            new, unit = _median(figure), figure["unit"]
            lines.append((figure["what"], _amount(old, unit), _amount(new, unit), _amount(new / old, "x")))
    return _headed(f"{ROWS[name].title}: {large['size']}", lines)


def _texts(results):
    return "\n".join(
        "\n  ".join([f"{title}:", *lines]) for row in results.values() for title, lines in row["texts"].items()
    )


def _lines(results, lines_of, suite=None):
    wanted = (name for name, row in ROWS.items() if name in results and suite in (None, row.suite))
    return [line for name in wanted for line in lines_of(name, results[name])]


def show(results):
    console = Console()
    if not console.is_terminal:
        console.width = 170
    for heads, lines in ((_FIGURES, _lines(results, _figure_lines)), (_TARGETS, _lines(results, _target_lines))):
        table = Table(*heads)
        for line in lines:
            table.add_row(*map(Text, line))
        if lines:
            console.print(table)
    if texts := _texts(results):
        print(texts)


def _markdown(heads, lines):
    rows = [f"| {' | '.join(line)} |" for line in (heads, ["---"] * len(heads), *lines)]
    return "\n".join(rows) if lines else "Not measured."


def render(results, page):
    """Fill each `<!-- bench:NAME -->` block of the page and of our README, and draw the chart beside the page."""
    blocks = {suite: _markdown(_FIGURES, _lines(results, _figure_lines, suite)) for suite in SUITES}
    blocks["tenfold"] = _markdown(_GROWTH, _lines(results, lambda name, _: _growth_lines(name, results), "tenfold"))
    targets = [line for suite in ("main", "other-parts") for line in _lines(results, _target_lines, suite)]
    blocks["targets"] = _markdown(_TARGETS, targets)
    blocks["plans"] = f"```\n{_texts(results)}\n```" if _texts(results) else "Not measured."
    blocks["machine"] = "\n\n".join(sorted({f"{row['machine']}." for row in results.values()}))
    if stolen := [share for row in results.values() for share in row["stolen"]]:
        disturbed = sum(share > MOST_STOLEN for share in stolen)
        blocks["machine"] += (
            f"\n\nIn {disturbed} of the {len(stolen)} turns that count, the host took more than "
            f"{MOST_STOLEN:.0%} of the processors' time; in the worst, {max(stolen):.1%}."
        )
    for each in (page, Path(__file__).with_name("README.md")):
        text = re.sub(
            r"(<!-- bench:([\w-]+) -->\n).*?(<!-- /bench -->)",
            lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}",
            each.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        each.write_text(text, encoding="utf-8")
    (page.parent / "images").mkdir(exist_ok=True)
    (page.parent / "images" / "performance.svg").write_text(_chart(results), encoding="utf-8")


def _chart(results):
    """A group of bars for each target that has peers, each group on a scale of its own that starts at zero."""
    parts, y = [], 6
    for name, row in ((name, results[name]) for name in MAIN if name in results):
        for target in row["targets"]:
            figures = [figure for figure in row["figures"] if figure["what"] == target["what"]]
            if len(figures) < 2:
                continue
            y += 24
            title = escape(f"{ROWS[name].title}: {target['what']}")
            better = f"{'more' if target['higher'] else 'less'} is better"
            parts.append(
                f'<text x="12" y="{y}"><tspan font-weight="bold">{title}</tspan> '
                f'<tspan fill="#57606a">({better})</tspan></text>'
            )
            for figure in figures:
                y += 19
                width = max(1, 470 * _median(figure) / max(map(_median, figures)))
                colour = "#1a7f37" if figure["side"] == US else "#afb8c1"
                parts += [
                    f'<text x="150" y="{y}" text-anchor="end">{escape(figure["side"])}</text>',
                    f'<rect x="158" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>',
                    f'<text x="{164 + width:.1f}" y="{y}">{_amount(_median(figure), figure["unit"])}</text>',
                ]
            y += 6
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y + 12}" viewBox="0 0 720 {y + 12}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328" role="img">'
        f'<title>{US} beside its peers</title><rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])
