"""The direction of imports between the package's folders."""

import ast
import subprocess
import sys

from kit import ROOT

PACKAGE = ROOT / "ppl_callbacks"
# Each may import from the layers below it, and from none beside it.
LAYERS = [
    {"__init__"},
    {"callbacks", "cli"},
    {"hosts"},
    {"run"},
    {"monitor", "step_zero", "alarms", "output"},
    {"feature", "meeting", "metric", "comparison"},
    {"tally"},
    {"capture", "text"},
    {"nll", "sequences", "distributed", "score_files"},
    {"trouble"},
    {"totals", "findings", "tensors", "upstream"},
]
ONLY_IN = {
    "pytorch_lightning": {"hosts/lightning.py"},
    "wandb": {"output/wandb.py"},
    "transformers": {"text/hub.py"},
}


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = [node.module] if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield path.relative_to(PACKAGE), ".".join([*base, alias.name]).split(".")


def test_imports_go_down_the_layers():
    depth = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path, name in imports():
        own = path.parts[0].removesuffix(".py")
        if name[0] == "ppl_callbacks" and name[1] != own and name[1] in depth:
            assert depth[name[1]] > depth[own], f"{path} imports {'.'.join(name)}"
        assert str(path) in ONLY_IN.get(name[0], {str(path)}), f"{path} imports {name[0]}"


def test_the_core_imports_torch_alone():
    heavy = "{'pytorch_lightning', 'torchmetrics', 'transformers', 'wandb'}"
    parts = ("cli", "run", "step_zero.feature", "monitor.feature", "alarms.feature")
    names = ", ".join(f"ppl_callbacks.{part}" for part in parts)
    program = f"import sys, {names}; sys.exit(len({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
