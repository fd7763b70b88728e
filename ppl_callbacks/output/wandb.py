"""The one place that imports wandb. Lightning's logger owns the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from ppl_callbacks.findings import Finding
from ppl_callbacks.output.console import Notices
from ppl_callbacks.upstream import wandb_key

STEP = "trainer/global_step"
P = ParamSpec("P")


def _to_wandb(
    method: Callable[Concatenate[Board, P], None],
) -> Callable[Concatenate[Board, P], None]:
    @wraps(method)
    def guarded(board: Board, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if board.logger is not None:
            with board.notices.survive("A call to W&B"):
                method(board, *args, **kwargs)

    return guarded


class Board:
    """What goes to W&B beyond plain figures. Without a `WandbLogger`, every method does nothing."""

    def __init__(self, logger: Any, notices: Notices) -> None:
        self.logger, self.notices = logger, notices
        self._defined: set[str] = set()
        self._findings: list[list[Any]] = []

    @_to_wandb
    def curves(self, keys: Iterable[str], references: Mapping[str, float]) -> None:
        """Give the keys their x-axis, and add reference values to the row about to be logged."""
        run = self.logger.experiment
        if not self._defined:
            run.define_metric(STEP)  # Lightning does so only if it started the run
        for key in {*keys, *references} - self._defined:
            run.define_metric(wandb_key(self.logger, key), step_metric=STEP)
            self._defined.add(key)
        run.log({wandb_key(self.logger, key): x for key, x in references.items()}, commit=False)

    @_to_wandb
    def summary(self, values: Mapping[str, Any]) -> None:
        named = {wandb_key(self.logger, key): value for key, value in values.items()}
        self.logger.experiment.summary.update(named)

    def findings(self, found: Sequence[Finding], step: int) -> None:
        for one in found:
            if one.level != "note":
                self._alert(one, step)
        self._findings += [[step, one.level, one.code, one.message] for one in found]
        self.table("findings", ["step", "level", "code", "message"], self._findings, step)

    @_to_wandb
    def table(self, key: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        import wandb

        self.logger.log_metrics({key: wandb.Table(columns=list(columns), data=list(rows))}, step)

    @_to_wandb
    def lines(
        self, key: str, x: str, lines: Mapping[str, Sequence[Sequence[float]]], step: int
    ) -> None:
        """One chart of named lists of (x, y) points."""
        import wandb

        xs, ys = ([[point[i] for point in line] for line in lines.values()] for i in (0, 1))
        chart = wandb.plot.line_series(xs, ys, keys=list(lines), title=key, xname=x)
        self.logger.log_metrics({key: chart}, step)

    @_to_wandb
    def page(self, key: str, html: str, step: int) -> None:
        import wandb

        self.logger.log_metrics({key: wandb.Html(html, inject=False)}, step)

    @_to_wandb
    def _alert(self, found: Finding, step: int) -> None:
        # W&B drops a repeated title for a minute, so the title holds the step.
        level = "ERROR" if found.level == "error" else "WARN"
        title = f"{found.code} at step {step}"
        self.logger.experiment.alert(title=title, text=found.message, level=level)
