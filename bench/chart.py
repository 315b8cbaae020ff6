"""Curves over time, as SVG."""

from collections.abc import Mapping, Sequence

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 720, 340, 50, 50, 90, 40
COLOURS = "#0b6bcb", "#d9480f"


def chart(title: str, curves: Mapping[str, Sequence[float]], events: Mapping[float, str], top: int, step: int) -> str:
    """Each curve has a point for each second."""
    seconds = max(map(len, curves.values()))

    def x(second: float) -> float:
        return round(LEFT + second / seconds * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - value / top * (HEIGHT - TOP - BOTTOM), 1)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    parts.append(f'<text x="{LEFT}" y="22" font-weight="bold">{title}</text>')
    for value in range(0, top + 1, step):
        parts.append(f'<path d="M{x(0)} {y(value)}H{x(seconds)}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(value) + 4}" text-anchor="end">{value}</text>')
    for second in range(0, seconds + 1, 10):
        parts.append(f'<text x="{x(second)}" y="{y(0) + 22}" text-anchor="middle">{second} s</text>')
    for second, label in events.items():
        parts.append(f'<path d="M{x(second)} {y(0)}V{TOP - 14}" stroke="#777" stroke-dasharray="4"/>')
        parts.append(f'<text x="{x(second) + 5}" y="{TOP - 5}" fill="#555">{label}</text>')
    for place, ((name, values), colour) in enumerate(zip(curves.items(), COLOURS, strict=False)):
        points = " ".join(f"{x(second + 0.5)},{y(value)}" for second, value in enumerate(values))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{x(seconds) + 8}" y="{TOP + 40 + 20 * place}" fill="{colour}">{name}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" style="font: 13px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])
