"""What users may rely on, and what may import what."""

import ast
import importlib
import inspect
import typing
from pathlib import Path

import mrtr_state
from mrtr_state import cli
from mrtr_state.core.protocol import errors
from tests.unit.packages import FRAMEWORKS, PACKAGES

SOURCE = Path(mrtr_state.__file__).parent
RELEASED = Path(__file__).parents[1] / "surface.txt"


def parameters(name, function):
    """A line for each way to pass each argument. A required one has a line of its own, so a new one shows."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name == "self":
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        default = "" if each.default is each.empty else "=" + (repr(each.default) if _is_plain(each.default) else "...")
        place = "" if each.kind is each.KEYWORD_ONLY else f"{position}:"
        yield f"{name}({place}{'' if each.kind is each.POSITIONAL_ONLY else each.name}{default})"


def _is_plain(value):
    return value is None or isinstance(value, (str, int, float, tuple))


def surface():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path
            if not inspect.isclass(value):
                yield from parameters(path, value)
                continue
            for member, function in inspect.getmembers(value, lambda each: getattr(each, "__code__", None)):
                if not member.startswith("_") or (member == "__init__" and name not in ("Flow", "Store")):
                    yield f"{'async ' * inspect.iscoroutinefunction(inspect.unwrap(function))}{path}.{member}"
                    yield from parameters(f"{path}.{member}", function)
    yield from (f"reason {reason}" for reason in typing.get_args(errors.Reason))
    yield from (f"Declined.reason {reason}" for reason in typing.get_args(errors.DeclineReason))
    for command, parser in cli._parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            yield f"mrtr-state {command} {(action.option_strings or [action.dest])[-1]}{' !' * action.required}"


def test_the_public_surface_is_the_released_one():
    released, now = set(RELEASED.read_text().splitlines()), set(surface())
    released -= {line for line in released if line.removesuffix(" !") in now - {line}}  # An option may become optional.
    released -= {line for line in released if line not in now and line[:-1] + "=None)" in now}
    assert released - now == set(), "Programs rely on these. A line of surface.txt is never changed or removed."
    assert now - released == set(), "New public names are supported for good. If that is meant, add these lines."


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def importers(*names):
    return {str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.py") if set(names) & set(imports(path))}


def folders(*names):
    return {str(Path(path).parent) for path in importers(*names)}


def test_frameworks_stay_in_their_folders():
    for_types_alone = {"approvals/approvals.py", "approvals/local.py"}
    found = {str(Path(path).parent) for path in importers(*FRAMEWORKS) - for_types_alone}
    assert found == {"adapters/sdk", "adapters/proxy", "approvals/page"}


def test_templates_stay_in_the_page():
    assert folders("jinja2", "markupsafe") == {"approvals/page"}


def test_redis_stays_in_its_store():
    assert folders("redis") == {"stores/redis"}


def test_the_cipher_stays_in_one_file():
    assert importers("cryptography") == {"core/tokens/keys.py"}


def test_a_name_that_the_package_lacks_is_an_attribute_error():
    assert not hasattr(mrtr_state, "Flows")


def test_dir_shows_the_names_that_are_imported_on_first_use():
    assert set(mrtr_state.__all__) <= set(dir(mrtr_state))
