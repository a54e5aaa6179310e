"""The page's tables of time by module, by type of module and by operator."""

from collections import defaultdict
from typing import Any

from stoker.diagnose.timing.traces import module_seconds

Row = dict[str, Any]
_FIRST_ROWS, _MOST_ROWS = 10, 100
_PHASES = "forward", "backward", "optimizer", "evaluation"


def model_tables(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the tables that have rows. Types get one only where the modules are too many to take in."""
    modules = [row | {"seconds": module_seconds(row)} for row in report["modules"]]
    types = _by_type(modules) if len(modules) > _FIRST_ROWS else []
    tables = ("modules", "Module", modules), ("types", "Type", types), ("operators", "Operator", report["operators"])
    return [_table(*table) for table in tables if table[2]]


def _by_type(modules: list[Row]) -> list[Row]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for module in modules:
        groups[module["type"]].append(module)
    columns = "seconds", "forward_s", "backward_s", "evaluation_s", "flops_per_step"
    return [
        {"name": name, "type": f"{len(group):,} module{'s' * (len(group) > 1)}"}
        | {column: sum(module[column] or 0 for module in group) for column in columns}
        for name, group in groups.items()
    ]


def _table(key: str, subject: str, rows: list[Row]) -> dict[str, Any]:
    rows = sorted(rows, key=lambda row: -row["seconds"])
    return {
        "key": key,
        "subject": subject,
        "rows": rows[:_MOST_ROWS],
        "first": _FIRST_ROWS,
        "seconds": sum(row["seconds"] for row in rows) or 1.0,
        "phases": [phase for phase in _PHASES if any(row.get(f"{phase}_s") for row in rows)],
        "has_flops": any(row.get("flops_per_step") for row in rows),
    }
