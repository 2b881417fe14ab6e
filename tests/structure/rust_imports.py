"""Finds which files of a Rust crate import which, from the source alone.

Run it to list the circles of imports: `python tests/structure/rust_imports.py [CRATE_FOLDER...]`.
"""

import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]

# Comments and literals are matched so that paths inside them are skipped. Only the named group is kept.
TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'
    | (?P<token>\w+ | :: | \.\. | \S)""",
    re.VERBOSE | re.DOTALL,
)
ITEM_KEYWORDS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}

RustPath = tuple[str, ...]
# For each file, the files that it imports, each with one path that shows it.
Graph = dict[Path, dict[Path, str]]


@dataclass(eq=False)
class Module:
    file: Path
    folder: Path
    parent: "Module | None" = None
    children: dict[str, "Module"] = field(default_factory=dict)
    items: set[str] = field(default_factory=set)
    macros: set[str] = field(default_factory=set)
    macro_calls: set[str] = field(default_factory=set)
    aliases: dict[str, RustPath] = field(default_factory=dict)
    globs: list[RustPath] = field(default_factory=list)
    paths: set[RustPath] = field(default_factory=set)

    def ancestors(self) -> list["Module"]:
        """This module, then each one that contains it, up to the crate's root."""
        return [self, *(self.parent.ancestors() if self.parent else [])]

    def descendants(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.descendants()


def parse_file(module: Module) -> Module:
    matches = TOKEN.finditer(module.file.read_text(encoding="utf-8"))
    parse_body(module, deque([*(match["token"] for match in matches if match["token"]), "}"]))
    return module


def parse_body(module: Module, tokens: deque[str]) -> None:
    """Consumes a module's tokens, up to and including its closing brace."""
    depth = 1
    previous = ""
    while depth:
        token = tokens.popleft()
        if token in "{}":
            depth += 1 if token == "{" else -1
        elif token == "use" and tokens[0] != "<":
            parse_use(module, tokens, ())
        elif token == "mod":
            parse_child(module, tokens)
        elif token == "macro_rules":
            module.macros.add(tokens[1])
        elif token in ITEM_KEYWORDS:
            if depth == 1 and previous not in ("'", "*"):
                module.items.add(tokens[0])
        elif token.isidentifier() and previous not in (".", "::", "fn"):
            parse_inline_path(module, tokens, token)
        previous = token


def parse_child(module: Module, tokens: deque[str]) -> None:
    name = tokens.popleft()
    folder = module.folder / name
    if tokens.popleft() == "{":
        module.children[name] = Module(module.file, folder, module)
        parse_body(module.children[name], tokens)
    else:
        file = folder.with_suffix(".rs")
        module.children[name] = parse_file(Module(file if file.exists() else folder / "mod.rs", folder, module))


def parse_use(module: Module, tokens: deque[str], path: RustPath) -> None:
    """Consumes one branch of a `use` tree, whose earlier segments are `path`."""
    alias = None
    while tokens[0] not in (",", ";", "}"):
        token = tokens.popleft()
        if token == "{":
            while tokens[0] != "}":
                parse_use(module, tokens, path)
                if tokens[0] == ",":
                    tokens.popleft()
            tokens.popleft()
            return
        if token == "*":
            module.globs.append(path)
            module.paths.add(path)
            return
        if token == "as":
            alias = tokens.popleft()
        elif token.isidentifier() and not (token == "self" and path):
            path += (token,)
    module.aliases[alias or path[-1]] = path
    module.paths.add(path)


def parse_inline_path(module: Module, tokens: deque[str], first: str) -> None:
    path: RustPath = (first,)
    while tokens[0] == "::" and tokens[1].isidentifier():
        tokens.popleft()
        path += (tokens.popleft(),)
    if len(path) == 1 and tokens[0] == "!":
        module.macro_calls.add(first)
    # A lone lower-case word is a function only if it is called. Otherwise it is a variable or a field.
    if len(path) > 1 or first[0].isupper() or tokens[0] == "(":
        module.paths.add(path)


@dataclass
class Target:
    """What a path names: a module, or an item in it. `via` has the modules that re-export it."""

    module: Module
    is_item: bool = False
    via: tuple[Module, ...] = ()


def look_up(module: Module, name: str, visiting: frozenset[tuple[Module, str]]) -> Target | None:
    """What `name` means inside `module`, or None if it comes from another crate."""
    if name == "crate":
        return Target(module.ancestors()[-1])
    if name == "self":
        return Target(module)
    if name == "super":
        return Target(module.ancestors()[1])
    if name in module.children:
        return Target(module.children[name])
    if name in module.items or name in module.macros:
        return Target(module, is_item=True)
    if (module, name) in visiting:
        return None
    visiting |= {(module, name)}
    if name in module.aliases:
        return resolve(module, module.aliases[name], visiting)
    for glob in module.globs:
        source = resolve(module, glob, visiting)
        if source and not source.is_item and (found := look_up(source.module, name, visiting)):
            return found
    return None


def resolve(module: Module, path: RustPath, visiting: frozenset[tuple[Module, str]] = frozenset()) -> Target | None:
    target = look_up(module, path[0], visiting)
    for name in path[1:]:
        if target is None or target.is_item:
            break
        # A name that is not found there was defined by a macro, or re-exported from another crate.
        found = look_up(target.module, name, visiting) or Target(target.module, is_item=True)
        target = Target(found.module, found.is_item, (*found.via, target.module) if found.is_item else ())
    return target


def imports_of(module: Module, modules: list[Module]) -> Iterator[tuple[Module, str]]:
    # Longer paths come first, since they say more in a report.
    for path in sorted(module.paths, key=lambda path: (-len(path), path)):
        if target := resolve(module, path):
            yield from ((source, "::".join(path)) for source in (target.module, *target.via))
    # `#[macro_use]` puts macros in scope with no path.
    for name in sorted(module.macro_calls - module.macros - module.aliases.keys()):
        yield from ((source, f"{name}!") for source in modules if name in source.macros)


def import_graph(root: Path) -> Graph:
    """The imports of the crate that starts at `root`, but for those between a module and what it contains."""
    modules = list(parse_file(Module(root, root.parent)).descendants())
    containing = {module.file: {outer.file for outer in module.ancestors()} for module in modules}
    graph: Graph = {file: {} for file in containing}
    for module in modules:
        for source, path in imports_of(module, modules):
            if source.file not in containing[module.file] and module.file not in containing[source.file]:
                graph[module.file].setdefault(source.file, path)
    return graph


def shortest_route(graph: Graph, start: Path, end: Path) -> list[Path] | None:
    routes = deque([[start]])
    seen = {start}
    while routes:
        route = routes.popleft()
        if route[-1] == end:
            return route
        for file in sorted(graph[route[-1]].keys() - seen):
            seen.add(file)
            routes.append([*route, file])
    return None


def circles(root: Path) -> list[str]:
    """Describes the circles, shortest first. One that shares an import with an earlier one is left out."""
    graph = import_graph(root)
    routes = (shortest_route(graph, source, file) for file in graph for source in graph[file])
    reported: set[tuple[Path, Path]] = set()
    lines = []
    for route in sorted(filter(None, routes), key=lambda route: (len(route), route)):
        imports = list(pairwise([*route, route[0]]))
        if reported.isdisjoint(imports):
            reported.update(imports)
            steps = (f"{file.relative_to(root.parent)} uses {graph[file][source]}" for file, source in imports)
            lines.append("; ".join(steps))
    return lines


def crate_roots(folders: list[Path] | None = None) -> list[Path]:
    """The first file of each library, binary, test and example that can have several. By default, of every package."""
    folders = folders or [file.parent for glob in ("*", "crates/*") for file in REPOSITORY.glob(f"{glob}/Cargo.toml")]
    globs = ("src/lib.rs", "src/main.rs", "tests/*/main.rs", "examples/*/main.rs")
    return sorted(root for folder in folders for glob in globs for root in folder.glob(glob))


if __name__ == "__main__":
    roots = crate_roots([Path(folder) for folder in sys.argv[1:]])
    lines = [f"{root.parent}: {circle}" for root in roots for circle in circles(root)]
    print("\n".join(lines) or "no circles")
    sys.exit(bool(lines))
