"""Draws docs/footprint.svg from the table of memory in docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
SERIES = (("fencepool", "#0b62c4"), ("PyTorch, expandable", "#8c96a0"), ("PyTorch", "#e08a1e"))
LEFT, TOP, ROW, BAR, PER_UNIT, MOST = 160, 62, 34, 9, 250, 3.25


def rows() -> list[tuple[str, list[float]]]:
    """Each trace, with its ratios in the order of `SERIES`."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    table = page.split("\n| trace |")[1].split("\n\n")[0].splitlines()[2:]
    cells = [[cell.strip() for cell in line.split("|")] for line in table]
    return [(row[1], [float(row[at]) for at in (4, 6, 5)]) for row in cells]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" fill="#24292f" {style}>{words}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{colour}"/>'


def main() -> None:
    traces = rows()
    width, bottom = LEFT + (MOST - 1) * PER_UNIT + 20, TOP + ROW * len(traces)
    parts = [box(0, 0, width, bottom + 26, "white")]
    title = "Memory committed, over the live peak. Shorter is better."
    parts.append(text(LEFT, 20, title, 'font-size="14" font-weight="bold"'))
    for at, (name, colour) in enumerate(SERIES):
        x: float = LEFT + (0, 100, 270)[at]
        parts += [box(x, 33, 11, 11, colour), text(x + 16, 43, name)]
    for tick in (1, 1.5, 2, 2.5, 3):
        x = LEFT + (tick - 1) * PER_UNIT
        parts.append(box(x, TOP - 4, 1, bottom - TOP + 4, "#dde1e6"))
        parts.append(text(x, bottom + 16, f"{tick:g}×", 'text-anchor="middle"'))
    for row, (name, ratios) in enumerate(traces):
        y = TOP + ROW * row
        parts.append(text(LEFT - 8, y + 18, name, 'text-anchor="end"'))
        for at, (ratio, (_, colour)) in enumerate(zip(ratios, SERIES, strict=True)):
            parts.append(box(LEFT, y + BAR * at, 1 + (ratio - 1) * PER_UNIT, BAR - 1, colour))
    size = f'width="{width:g}" height="{bottom + 26}" font-family="sans-serif" font-size="12"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>", ""]
    (DOCS / "footprint.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
