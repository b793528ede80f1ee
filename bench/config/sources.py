"""Fingerprints of Python source, found without importing it."""

import ast
import hashlib
import pkgutil
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import distribution, packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import bench.builtin  # noqa: F401  (in a checkout, it adds the folders of our own parts)
from bench.config.settings import digest

FOUNDATIONS = ("torch", "numpy")  # every run rests on these alike
OPTIONAL = ("pytorch_optimizer", "prodigyopt", "schedulefree")  # the extra `optimizers`
_distributions = cache(packages_distributions)


def source_fingerprint(*modules: str) -> str:
    """Changes when one of these modules does, or a module of the user's that they import, however indirectly.

    An installed library counts by its version and its list of file checksums.
    """
    return digest(_sources(*modules))


def libraries_of(module: str) -> dict[str, str]:
    """The version of each installed library that the module's fingerprint covers."""
    tops = {name.partition(".")[0] for name in _sources(module) if _is_installed(name, _file_of(name))}
    return {name: distribution(name).version for top in sorted(tops) for name in _distributions().get(top, [])}


@cache  # for the whole process, which goes on running the code that it imported first
def _sources(*modules: str) -> dict[str, str]:
    pending, sources = list(modules), {}
    roots = {name.partition(".")[0] for name in pending}
    while pending:
        if (name := pending.pop()) in sources or not (path := _file_of(name)):
            continue
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names and path.is_relative_to(sys.base_prefix):
            continue
        if _is_installed(name, path):
            if top in roots:
                sources[name] = digest([_checksum(path), _installed(top)])
            elif top not in FOUNDATIONS:
                sources[top] = digest(_installed(top))
        elif top != "bench" or name.startswith("bench.builtin."):
            sources[name] = _checksum(path)
            pending += _imports(name, path) if path.suffix == ".py" else []
    return sources


def _is_installed(name: str, path: Path | None) -> bool:
    return bool(path and {"site-packages", "dist-packages"} & set(path.parts)) and name.partition(".")[0] != "bench"


def definitions_fingerprint(module: str) -> str | None:
    """For a module that has no file, as a notebook: of its functions, classes and plain values as they are now."""
    if module not in sys.modules or _file_of(module):
        return None

    def described(value: Any) -> Any:
        if isinstance(value, CodeType):
            return [value.co_code.hex(), value.co_names, [described(constant) for constant in value.co_consts]]
        if isinstance(value, (tuple, frozenset)):
            return (list if isinstance(value, tuple) else sorted)(str(described(item)) for item in value)
        if isinstance(value, FunctionType) and value.__module__ == module:
            return [described(value.__code__), described(value.__defaults__)]
        if isinstance(value, type) and value.__module__ == module:
            return {name: described(member) for name, member in vars(value).items()}
        return repr(value) if isinstance(value, (int, float, str)) else None

    found = {name: described(value) for name, value in vars(sys.modules[module]).items() if not name.startswith("_")}
    return digest({name: each for name, each in found.items() if each})


def module_in(text: str) -> str | None:
    """The module that a text such as `pkg.nets`, `pkg.nets.Wide` or `pkg.nets:Wide` names or reaches into."""
    words = re.split("[.:]", text)
    prefixes = (".".join(words[:count]) for count in range(len(words), 0, -1))
    return next(filter(_file_of, prefixes), None) if all(map(str.isidentifier, words)) else None


def _checksum(path: Path) -> str:
    """Line ends do not count, since Git may change them."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _file_of(name: str) -> Path | None:
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
        return Path(origin) if origin and Path(origin).is_file() else None
    origin, _ = _find(name)
    return Path(origin) if origin else None


def _find(name: str) -> tuple[str | None, list[str]]:
    """A module's file, and the folders of its submodules. It may be imported only inside a function, or never."""
    if name in sys.modules:
        return None, list(getattr(sys.modules[name], "__path__", []))
    package, _, last = name.rpartition(".")
    # Only a first word asks every finder, such as that of an editable install. For a later one that would import.
    spec = PathFinder.find_spec(last, _find(package)[1]) if package else find_spec(last) if last else None
    if not spec:
        return None, []
    return spec.origin if spec.has_location else None, list(spec.submodule_search_locations or [])


def _imports(name: str, path: Path) -> Iterator[str]:
    """Of our own modules, only the relative imports count, and those of other people's optimizers."""
    package, ours = name if path.stem == "__init__" else name.rpartition(".")[0], name.startswith("bench.")
    yield package
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # then nobody has imported it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) and not ours:
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package if node.level else not ours or node.module in OPTIONAL):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Call) and node.args and not ours and _is_import(node.func):
            yield from _named_by(node.args[0], package)


def _is_import(function: ast.expr) -> bool:
    return getattr(function, "attr", getattr(function, "id", None)) in ("import_module", "__import__")


def _named_by(argument: ast.expr, package: str) -> list[str]:
    """The modules that `import_module(argument)` may mean. `f"nets.{name}"` may mean any module of `nets`."""
    start = next((n.value for n in ast.walk(argument) if isinstance(n, ast.Constant) and isinstance(n.value, str)), "")
    start = package + start if start.startswith(".") else start
    if isinstance(argument, ast.Constant) or not start:
        return [start]
    parent = start.rpartition(".")[0]
    found = pkgutil.iter_modules(_find(parent)[1], f"{parent}.") if parent else pkgutil.iter_modules()
    return [module.name for module in found if module.name.startswith(start)]


@cache
def _installed(package: str) -> list[str]:
    found = [distribution(name) for name in sorted(_distributions().get(package, []))]
    records = (line for each in found for line in (each.read_text("RECORD") or "").splitlines())
    return [each.version for each in found] + sorted(r for r in records if r.startswith(package) and ".py," in r)
