"""Runs in each kernel. It adds the forms of a result that E2B's SDK has and Jupyter lacks."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.core.formatters import BaseFormatter

from . import charts

_replaced: dict[str, str | None] = {}


def set_up() -> None:
    display = get_ipython().display_formatter
    # The SDK's text of a string is the string, without quotes.
    display.formatters["text/plain"].for_type(str, lambda text, printer, _: _print(text, printer))
    display.formatters["application/json"].for_type(dict, _as_json)
    display.formatters["application/json"].for_type(list, _as_json)
    for name, convert in (("application/vnd.ax.chart+json", _chart), ("application/vnd.ax.data+json", _table)):
        display.formatters[name] = _Formatter(convert)
        display.active_types = [*display.active_types, name]


def lend(variables: dict[str, str]) -> None:
    """Sets environment variables until `take_back`."""
    _replaced.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


def take_back() -> None:
    while _replaced:
        name, value = _replaced.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class _Formatter(BaseFormatter):
    """Asks `convert` about every object. Matplotlib removes what is registered for its figures in the usual way."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        super().__init__()
        self._convert = convert

    def __call__(self, value: Any) -> Any:
        return self._convert(value)


def _print(text: str, printer: Any) -> None:
    printer.text(text if len(printer.stack) == 1 else repr(text))


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


def _is_a(value: Any, module: str, name: str) -> bool:
    """Imports nothing, so code that uses no such library does not wait for it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _chart(value: Any) -> Any:
    return charts.describe(value) if _is_a(value, "matplotlib.figure", "Figure") else None


def _table(value: Any) -> Any:
    if not _is_a(value, "pandas", "DataFrame"):
        return None
    table = json.loads(value.to_json(orient="split", date_format="iso", double_precision=15, default_handler=str))
    return {str(name): [row[index] for row in table["data"]] for index, name in enumerate(table["columns"])}
