"""The README's chart: an SVG with no background, in colours that read on light and dark pages."""

from html import escape

from benchmarks.results import Comparison

WIDTH, LEFT, LONGEST, TOP, PITCH, THICKNESS = 760, 290, 345, 44, 27, 17
TEXT, BAR, PEER = "#768390", "#2f81f7", "#9aa4af"


def draw(compared: list[Comparison], cpu: str) -> str:
    """A bar for each row, above a thin one for the fastest peer."""
    unit = LONGEST / max(1, *(each.ratio for each in compared))
    height = TOP + PITCH * len(compared) + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{TEXT}">',
        f'<text x="{LEFT}" y="22" font-size="15" font-weight="bold">Times as fast as the fastest peer</text>',
    ]
    for place, each in enumerate(compared):
        top, length = TOP + PITCH * place, unit * each.ratio
        line, peer = top + THICKNESS - 4, each.rival.side.label.partition(",")[0]
        parts += [
            f'<text x="{LEFT - 10}" y="{line}" text-anchor="end">{escape(each.row.title)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="{THICKNESS}" rx="2" fill="{BAR}"/>',
            f'<rect x="{LEFT}" y="{top + THICKNESS + 1}" width="{unit:.1f}" height="4" rx="1" fill="{PEER}"/>',
            f'<text x="{LEFT + max(length, unit) + 8:.1f}" y="{line}">'
            f'<tspan font-weight="bold" fill="{BAR}">{each.ratio:.1f}&#215;</tspan>&#160;{escape(peer)}</text>',
        ]
    note = f"Grey: the peer. One core unless stated. {escape(cpu)}."
    return "\n".join([*parts, f'<text x="10" y="{height - 8}" font-size="11">{note}</text>', "</svg>\n"])
