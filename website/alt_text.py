"""Says what a notebook's figure shows, from the code that drew it."""

import ast

# What a figure is, by the call that draws it: the course's own helpers, then Matplotlib's methods.
KINDS = {
    "ladder": "a bar chart of each variant's time",
    "sweep": "a line chart of each variant's speed",
    "picture_grid": "a grid of labeled pictures",
    "bar": "a bar chart",
    "barh": "a bar chart",
    "plot": "a line chart",
    "semilogy": "a line chart",
    "scatter": "a scatter plot",
    "imshow": "an image",
    "pcolormesh": "a grid of colored cells",
}
LABELS = {"title": "titled", "ylabel": "y axis", "xlabel": "x axis"}


class FigureDescriber:
    """Reads a notebook's cells in order, since one may draw with an earlier one's function."""

    def __init__(self) -> None:
        self._functions: dict[str, ast.FunctionDef] = {}

    def read(self, code: str) -> str:
        """Note a cell's functions, and describe what it draws. That is "" if nothing is known."""
        try:
            statements = ast.parse(code).body
        except SyntaxError:  # IPython's own syntax
            return ""

        calls = []
        for statement in statements:
            if isinstance(statement, ast.FunctionDef):
                self._functions[statement.name] = statement
            else:
                calls += _calls_in(statement)
        for name in dict.fromkeys(map(_name_of, calls)):
            if name in self._functions:
                calls += _calls_in(self._functions[name])

        kinds = dict.fromkeys(KINDS[name] for name in map(_name_of, calls) if name in KINDS)
        labels = dict.fromkeys(label for call in calls for label in _labels_of(call))
        parts = [" and ".join(kinds), *labels]
        return ", ".join(part for part in parts if part)


def _calls_in(statement: ast.stmt) -> list[ast.Call]:
    return [node for node in ast.walk(statement) if isinstance(node, ast.Call)]


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _labels_of(call: ast.Call) -> list[str]:
    """Return the title and axis labels that a call such as `axis.set(...)` gives as plain text."""
    texts = {
        keyword.arg: keyword.value.value
        for keyword in call.keywords
        if isinstance(keyword.value, ast.Constant)
    }
    return [f"{words} “{texts[name]!s}”" for name, words in LABELS.items() if name in texts]
