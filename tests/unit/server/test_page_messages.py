"""The codes and field names that the web page formats agree with the Python source."""

import ast
import re
from pathlib import Path

import pytest

import cil.runtime

RUNTIME_DIRECTORY = Path(cil.runtime.__file__).parent
HISTORY_PATH = RUNTIME_DIRECTORY / "store/history.py"
MESSAGES_SCRIPT = (RUNTIME_DIRECTORY / "server/static/messages.js").read_text()


def parse_formatters(table_name):
    """Return a mapping from each code in the JavaScript object `table_name` to the fields that it destructures."""
    body = re.search(rf"^const {table_name} = \{{$(.*?)^\}};$", MESSAGES_SCRIPT, re.DOTALL | re.MULTILINE)[1]
    entries = re.findall(r"^  (\w+): \((?:\{([\w\s,]*)(?:\.\.\.\w+ )?\})?\) =>", body, re.MULTILINE)
    assert len(entries) == len(re.findall(r"^  [^\s}/]", body, re.MULTILINE)), "Write: code: ({ field }) => text"
    return {code: set(re.findall(r"\w+", parameters)) for code, parameters in entries}


def find_string_literals(node):
    """Return the values that the expression `node` can have, if it is a string literal or a conditional of them."""
    if isinstance(node, ast.IfExp):
        return find_string_literals(node.body) + find_string_literals(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def resolve_variable(node, tree):
    """Return the expression last assigned to the variable `node` before it in `tree`, or `node` if there is none."""
    if not isinstance(node, ast.Name):
        return node
    assignments = [
        item
        for item in ast.walk(tree)
        if isinstance(item, ast.Assign) and item.lineno < node.lineno and ast.unparse(item.targets[0]) == node.id
    ]
    return max(assignments, key=lambda item: item.lineno).value if assignments else node


def find_dict_keys(node, tree):
    """Return the literal keys of the dictionary `node`, which may be a variable in `tree`."""
    node = resolve_variable(node, tree)
    return {key.value for key in getattr(node, "keys", ()) if isinstance(key, ast.Constant)}


def find_coded_calls(path, include_errors=True):
    """Yield (code, field names) for each `Message` and error with a literal code in the Python file `path`."""
    tree = ast.parse(path.read_text())
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call):
            continue
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if ast.unparse(call.func) == "Message":
            arguments = dict(zip(("code", "text", "fields"), call.args, strict=False)) | keywords
            code_node = arguments.get("code")
            field_names = find_dict_keys(arguments.get("fields"), tree)
        elif include_errors:
            code_node = keywords.get("code")
            field_names = set(keywords) | find_dict_keys(keywords.get(None), tree)  # None is the key of **fields.
        else:
            continue
        for code in find_string_literals(code_node):
            yield code, field_names


@pytest.fixture(scope="module")
def coded_calls():
    return [call for path in RUNTIME_DIRECTORY.rglob("*.py") for call in find_coded_calls(path)]


@pytest.mark.parametrize("table_name", ["MESSAGE_FORMATTERS", "CHANGE_FORMATTERS"])
def test_every_formatted_code_exists_in_the_source(coded_calls, table_name):
    source_codes = {code for code, _ in coded_calls}
    assert parse_formatters(table_name).keys() - source_codes == set()


@pytest.mark.parametrize("table_name", ["MESSAGE_FORMATTERS", "CHANGE_FORMATTERS"])
def test_every_formatted_field_is_passed_with_its_code(coded_calls, table_name):
    formatters = parse_formatters(table_name)
    missing_fields = [
        (code, formatters[code] - field_names)
        for code, field_names in coded_calls
        if code in formatters and not formatters[code] <= field_names
    ]
    assert missing_fields == []


def test_the_page_explains_every_documented_reason():
    documentation = (RUNTIME_DIRECTORY.parent / "docs/predictions.md").read_text()
    table = re.search(r"^\| `reason` \|.*?\n\n", documentation, re.DOTALL | re.MULTILINE)[0]
    formatters = re.search(r"^const REASON_FORMATTERS = \{$(.*?)^\};$", MESSAGES_SCRIPT, re.DOTALL | re.MULTILINE)[1]
    documented_reasons = set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) - {"reason"}
    assert documented_reasons == set(re.findall(r"^  (\w+):", formatters, re.MULTILINE))


def test_the_history_codes_are_exactly_those_that_the_page_formats():
    history_codes = {code for code, _ in find_coded_calls(HISTORY_PATH, include_errors=False)}
    assert history_codes == parse_formatters("CHANGE_FORMATTERS").keys()
