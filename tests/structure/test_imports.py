"""Inside a crate no files import each other in a circle, a module and its own children aside."""

import pytest
from rust_imports import REPOSITORY, circles, crate_roots, import_graph


@pytest.mark.parametrize("root", crate_roots(), ids=lambda root: str(root.relative_to(REPOSITORY)))
def test_no_files_import_each_other(root):
    found = circles(root)
    assert not found, "\n".join(found)


def test_every_source_file_is_checked():
    checked = {file for root in crate_roots() for file in import_graph(root)}
    sources = {file for glob in ("*", "crates/*") for file in REPOSITORY.glob(f"{glob}/src/**/*.rs")}
    assert sources and not sources - checked


def circles_in(folder, **files):
    """The circles of a crate in which `a` imports `b`. Each keyword is a file, with `_` for `/`."""
    files = {"lib": "mod a; mod b; pub use a::A; pub use a::*;", "a": "use crate::b::B; pub struct A;"} | files
    for name, source in files.items():
        file = folder / f"{name.replace('_', '/')}.rs"
        file.parent.mkdir(exist_ok=True)
        file.write_text(source)
    return circles(folder / "lib.rs")


@pytest.mark.parametrize(
    "source",
    [
        "use crate::a::A;",
        "use super::a::A as Other;",
        "use crate::A;",
        "use crate::{b::B as _, a::{self}};",
        "use crate::a::*;",
        "use crate::*; fn f(_: A) {}",
        "fn f() -> crate::A { todo!() }",
        "fn f<'x>(c: &'x char) { if *c == '\"' { super::a::A::new(); } }",
        "mod inner { use super::super::A; }",
        "macro_rules! make { () => { $crate::A }; }",
    ],
)
def test_each_way_to_import_is_seen(tmp_path, source):
    [circle] = circles_in(tmp_path, b=f"pub struct B; {source}")
    assert circle.startswith("a.rs uses crate::b::B; b.rs uses ")


@pytest.mark.parametrize(
    "source",
    [
        "/// See [`crate::A`].\n/* use crate::A; */",
        'const TEXT: [&str; 2] = ["\\" crate::A", r#"" crate::A"#];',
        "use other::a::A;",
        "use crate::*; fn f(a: u8) -> u8 { a }",
    ],
)
def test_mentions_are_not_imports(tmp_path, source):
    assert circles_in(tmp_path, b=f"pub struct B; {source}") == []


def test_a_folder_does_not_hide_a_circle(tmp_path):
    found = circles_in(tmp_path, b_mod="mod c; pub use c::*;", b_c="use crate::A; pub struct B;")
    assert found == ["a.rs uses crate::b::B; b/c.rs uses crate::A"]


def test_longer_circles_are_seen(tmp_path):
    found = circles_in(tmp_path, lib="mod a; mod b; mod c;", b="use crate::c;", c="use crate::a;")
    assert found == ["a.rs uses crate::b::B; b.rs uses crate::c; c.rs uses crate::a"]


def test_a_module_and_its_children_may_import_each_other(tmp_path):
    assert circles_in(tmp_path, b_mod="mod c; use c::C; pub struct B;", b_c="use super::B; pub struct C;") == []
