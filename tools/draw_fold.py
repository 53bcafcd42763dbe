"""Draw the README's graph before and after a fold. Needs Graphviz: python -m tools.draw_fold"""

from __future__ import annotations

import subprocess
from pathlib import Path

import onnx

import renorm_onnx

ROOT = Path(__file__).parents[1]
NORM_OPERATORS = {"Sub", "Div", "Mul", "Add"}


def row(model: onnx.ModelProto, title: str) -> str:
    """A graph that is one line of nodes, with each run of norm arithmetic in one box."""
    boxes: list[list[str]] = []
    for node in model.graph.node:
        if boxes and {node.op_type, boxes[-1][-1]} <= NORM_OPERATORS:
            boxes[-1].append(node.op_type)
        else:
            boxes.append([node.op_type])
    names = [f'"{title}{index}"' for index in range(len(boxes))]
    lines = [f'"{title}" [shape=plain, style="", label="{title}:\\n{len(model.graph.node)} nodes"]']
    for name, ops in zip(names, boxes, strict=True):
        colour = "#f9c9a6" if ops[0] in NORM_OPERATORS else "#cfe2f7"
        shape = "record" if len(ops) > 1 else "box"
        lines.append(f'{name} [label="{"|".join(ops)}", shape={shape}, fillcolor="{colour}"]')
    return "\n".join([*lines, f'"{title}" -> {names[0]} [style=invis]', " -> ".join(names)])


def main() -> None:
    before = onnx.load(ROOT / "tests/fixtures/library_exports/sb3_crossq_actor_dynamo.onnx")
    after = renorm_onnx.fold(before).model
    style = 'rankdir=LR; ranksep=0.3; dpi=110; node [style="filled,rounded", fontname=Helvetica]'
    text = f"digraph {{ {style}\n{row(after, 'after')}\n{row(before, 'before')} }}"
    subprocess.run(
        ["dot", "-Tpng", "-o", ROOT / "docs/images/before-after.png"],
        input=text.encode(),
        check=True,
    )


if __name__ == "__main__":
    main()
