"""One stretch of a replay as an SVG picture: a row for each GPU, a panel for each scheduler."""

from collections.abc import Mapping, Sequence

from simulation import Job

_COLOURS = {"8-GPU": "#d1495b", "4-GPU": "#edae49", "single": "#30638e", "sweep": "#8fb8de", "debug": "#2a9d8f"}
_HOURS, _LEFT, _WIDTH, _ROW = 30, 12, 840, 11


def draw(runs: Mapping[str, Sequence[Job]], gpus: int) -> str:
    """It begins a little before the second 8-GPU job arrives, by when the queue has filled."""
    wide = sorted(job.submitted for job in next(iter(runs.values())) if job.kind == "8-GPU")[1]
    begin, panel = wide - 4 * 3600, gpus * _ROW + 34
    height = panel * len(runs) + 44

    def x(moment: float) -> float:
        return round(_LEFT + _WIDTH * min(max((moment - begin) / (_HOURS * 3600), 0), 1), 1)

    shapes = [f'<rect width="{_WIDTH + 2 * _LEFT}" height="{height}" fill="white"/>']
    for at, (scheduler, jobs) in enumerate(runs.items()):
        top = at * panel + 24
        waited = next((job.started or 0) - wide for job in jobs if job.kind == "8-GPU" and job.submitted == wide)
        shapes.append(f'<text x="{_LEFT}" y="{top - 7}">{scheduler}: the 8-GPU job waits {waited / 3600:.1f} h</text>')
        shapes.append(f'<rect x="{_LEFT}" y="{top}" width="{_WIDTH}" height="{gpus * _ROW}" fill="#eee"/>')
        for job in jobs:
            left, right = x(job.started or 0), x((job.started or 0) + job.duration)
            for uuid in job.gpus if right > left else ():
                place = f'x="{left}" y="{top + int(uuid.partition("-")[2]) * _ROW}"'
                size = f'width="{max(right - left - 0.5, 0.5):.1f}" height="{_ROW - 1}"'
                shapes.append(f'<rect {place} {size} fill="{_COLOURS[job.kind]}"/>')
        shapes.append(f'<path d="M{x(wide)} {top - 3}v{gpus * _ROW + 6}" stroke="black" stroke-dasharray="3 2"/>')
    for hour in range(0, _HOURS, 6):
        shapes.append(f'<text x="{x(begin + hour * 3600)}" y="{height - 38}">{hour} h</text>')
    for at, (kind, colour) in enumerate({**_COLOURS, "idle": "#eee"}.items()):
        shapes.append(f'<rect x="{_LEFT + at * 85}" y="{height - 22}" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{_LEFT + at * 85 + 17}" y="{height - 12}">{kind}</text>')
    shapes.append(f'<text x="{_LEFT + 560}" y="{height - 12}">dashed: the 8-GPU job arrives</text>')
    frame = f'viewBox="0 0 {_WIDTH + 2 * _LEFT} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join((f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"))
