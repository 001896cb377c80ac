"""Writes the results of all stages as report.json and report.md."""

import json
from dataclasses import asdict
from textwrap import indent


def format_table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def format_markdown(system, results):
    sections = [
        "# trimtab GPU check",
        format_table(["system", "value"], system.items()),
        format_table(
            ["stage", "status", "seconds"],
            [[r.name, r.status, f"{r.seconds:.0f}"] for r in results],
        ),
    ]
    for result in results:
        sections.append(f"## {result.name}")
        if result.metrics:
            rows = [[m.name, m.format_value(m.value), m.format_target()] for m in result.metrics]
            sections.append(format_table(["metric", "measured", "target"], rows))
        if result.status != "passed" or not result.metrics:
            lines = result.log_tail[-1:] if result.status == "passed" else result.log_tail
            sections.append(indent("\n".join(lines), "    "))
    return "\n\n".join(sections) + "\n"


def write_report(system, results, output_directory):
    content = {"system": system, "stages": [asdict(result) for result in results]}
    (output_directory / "report.json").write_text(json.dumps(content, indent=1))
    (output_directory / "report.md").write_text(format_markdown(system, results))
