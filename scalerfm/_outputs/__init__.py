"""Predictions as tables, and where and how those are written."""

from scalerfm._outputs.columns import (
    by_output,
    class_columns,
    class_table,
    draw_columns,
    draw_table,
    effects_table,
    named_slopes,
    prediction_columns,
    prediction_table,
)
from scalerfm._outputs.destination import check_output, checked_output
from scalerfm._outputs.output import write_tables

__all__ = [
    "by_output",
    "check_output",
    "checked_output",
    "class_columns",
    "class_table",
    "draw_columns",
    "draw_table",
    "effects_table",
    "named_slopes",
    "prediction_columns",
    "prediction_table",
    "write_tables",
]
