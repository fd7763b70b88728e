"""The one place that imports wandb. The user, or their trainer, owns the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ppl_callbacks.feature import Lines, Page, Table
from ppl_callbacks.findings import Finding

# The series that W&B draws by default. Every other key is logged, and one search away.
SHOWN = {
    "train/ppl", "train/bits_per_token", "val/ppl", "val/bits_per_token", "val/bits_per_byte",
    "val/gap", "test/ppl", "test/bits_per_token",
}  # fmt: skip


class WandbSink:
    """Writes to a W&B run without moving its step counter past the user's.

    Every committed row advances `run.step`, and W&B drops whatever is then logged to an earlier
    step. So our values join the open row, and that is committed only once the training step has
    moved on, and only if nobody else has committed it.
    """

    def __init__(self, run: Callable[[], Any], x_axis: str, rename: Callable[[str], str]) -> None:
        self._run, self._x_axis, self._rename = run, x_axis, rename
        self._defined: set[str] = set()
        self._findings: list[list[Any]] = []
        self._open: tuple[int, int, dict[str, Any]] | None = None  # `run.step`, our step, values

    @property
    def is_there(self) -> bool:
        return self._run() is not None

    @property
    def is_holding(self) -> bool:
        return self._open is not None

    def define(self, keys: Iterable[str], prefix: str) -> None:
        """Give each key its x-axis, and hide all but a few."""
        run = self._run()
        if not self._defined:
            run.define_metric(self._x_axis)  # Lightning does so only if it started the run
        for key in keys:
            if (name := self._rename(key)) not in self._defined:
                self._defined.add(name)
                hidden = key.removeprefix(prefix) not in SHOWN
                run.define_metric(name, step_metric=self._x_axis, hidden=hidden)

    def row(self, values: Mapping[str, Any], step: int) -> None:
        run, named = self._run(), {self._rename(key): value for key, value in values.items()}
        now, held = run.step, dict[str, Any]()
        if self._open is not None and self._open[0] == now:
            _, held_step, held = self._open
            figures = [key for key, value in named.items() if isinstance(value, int | float)]
            if held_step != step or any(held.get(key, named[key]) != named[key] for key in figures):
                run.log({}, commit=True)
                now, held = now + 1, {}
        run.log({**named, self._x_axis: step}, commit=False)
        self._open = (now, step, held | named)

    def release(self, updates: int) -> None:
        """Commit our row, unless the user may still log to it as `step=updates`."""
        run = self._run()
        if self._open is not None and run is not None and run.step == self._open[0]:
            if self._open[0] == updates:
                return
            run.log({}, commit=True)
        self._open = None

    def summary(self, values: Mapping[str, Any]) -> None:
        self._run().summary.update({self._rename(key): value for key, value in values.items()})

    def findings(self, findings: Sequence[Finding], step: int) -> None:
        for finding in findings:
            at = step if finding.step is None else finding.step
            self._findings.append([at, finding.level, finding.code, finding.message])
            # W&B drops a repeated title for a minute, so the title holds the step.
            level = "ERROR" if finding.level == "error" else "WARN"
            self._run().alert(
                title=f"{finding.code} at step {at}", text=finding.message, level=level
            )
        self.charts({"findings": Table(["step", "level", "code", "message"], self._findings)}, step)

    def charts(self, charts: Mapping[str, Lines | Table | Page], step: int) -> None:
        self.row({key: _media(key, chart) for key, chart in charts.items()}, step)


def _media(key: str, chart: Lines | Table | Page) -> Any:
    import wandb

    if isinstance(chart, Page):
        return wandb.Html(chart.html, inject=False)
    if isinstance(chart, Table):
        return wandb.Table(columns=list(chart.columns), data=list(chart.rows))
    xs, ys = ([[point[i] for point in line] for line in chart.lines.values()] for i in (0, 1))
    return wandb.plot.line_series(xs, ys, keys=list(chart.lines), title=key, xname=chart.x_name)
