"""Jinja2's language and Python's values, against transformers. Each line of tests/data/jinja is a template."""

import pytest
from harness import BINARY, DATA, RIVERS
from templates import ours, serving_bytes, theirs

CASES = {
    f"{file.stem}:{number}": line
    for file in sorted((DATA / "jinja").glob("*.jinja"))
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1)
}
CASES |= {
    "line ends": "a\r\n  {% if true %}\r\nb\rc{{ 'd\r\ne' }}\r\n\t{# f #}\r\n{% endif %}\r\n",
    "raw lines": "{% raw %}\na\n  {% endraw %}\nb{%- raw %}\n{% endraw %}{% raw -%}\n c {%- endraw %}{% if not raw %}\nd{% endif %}",
    "white space": "a\n  {{ 1 }}\n  {% if true %}  \n b {% endif %}\n\n {%- if true -%}\n c\n  {%+ endif %}\n{{ 'd\\\ne' }}",
}
VARIABLES = {
    "small": 1e-07,
    "large": 1.5e22,
    "word": "Tromsø",
    "prose": "The well-known rivers of  Norway run north-east, mostly.",
    "numbers": [3, 1, 2],
    "data": {"name": "é'", "nothing": None, "list": [True, 2.0, 1e-07], "empty": {}},
    "schema": {"type": "array", "items": {"type": "string"}, "update": 1},
    "people": [{"name": "b", "age": 40, "pet": "cat"}, {"name": "A", "age": 40}, {"name": "c", "age": 9}],
}


def chosen_by_name(name):
    return f"{{% if case == '{name}' %}}{CASES[name]}{{% endif %}}"


@pytest.fixture(scope="module")
def all_cases(tmp_path_factory):
    template = tmp_path_factory.mktemp("jinja") / "cases.jinja"
    template.write_bytes(("".join(map(chosen_by_name, CASES)) + "{{ messages[0].content }}").encode())
    with serving_bytes(str(BINARY), template) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_it_renders_as_in_transformers(all_cases, name):
    conversation = {"messages": RIVERS, "chat_template_kwargs": {"case": name, **VARIABLES}}
    expected = theirs(chosen_by_name(name) + "{{ messages[0].content }}", conversation)
    assert isinstance(expected, str) and ours(all_cases, conversation) == expected


def repeated(start, step):
    return f"{{% set ns = namespace(v={start}) %}}{{% for _ in range(99999) %}}{{% set ns.v = {step} %}}{{% endfor %}}"


COSTLY = {
    repeated("'x'", "ns.v + ns.v"): "32 MiB",
    repeated("'x'", "ns.v ~ ns.v"): "32 MiB",
    repeated("[1]", "ns.v + ns.v"): "64 MiB",
    repeated("[]", "ns.v + ['x' * 1000000]"): "64 MiB",
    repeated("[]", "[ns.v, ns.v]"): "64 MiB",
    repeated("[]", "[ns.v]"): "200 deep",
    repeated("[]", "[ns.v] | select"): "200 deep",
    repeated("{}", "dict(a=ns.v)"): "200 deep",
    "{% set ns = namespace() %}{% set v = [ns] %}{% set ns.v = v %}{{ v | tojson }}": "200 deep",
    "{% set text %}{% for _ in range(99999) %}{{ 'x' * 1000000 }}{% endfor %}{% endset %}": "instructions",
    "{{ range(99999) | map('center', 1000000) | list | length }}": "instructions",
    "{{ 'x' * n }}": "instructions",
    "{{ [1] | tojson(indent=n) }}": "32 MiB",
    "{{ 'a\nb' | indent(n) }}": "32 MiB",
    "{{ '%*s' % (n, 'a') }}": "32 MiB",
    "{{ '{:>{}}'.format('a', n) }}": "32 MiB",
    "{{ 'a'.zfill(n) }}": "32 MiB",
    "{{ (['x' * 1000000] * 1000) | join }}": "32 MiB",
    "{{ ['x' * 1000000] * 1000 }}": "32 MiB",
}


def test_a_template_that_would_fill_the_memory_is_stopped(tmp_path):
    cases = "".join(f"{{% if case == {index} %}}{case}{{% endif %}}" for index, case in enumerate(COSTLY))
    (tmp_path / "costly.jinja").write_text(cases + "{{ messages[0].content }}")
    with serving_bytes(str(BINARY), tmp_path / "costly.jinja") as server:
        for index, (case, named) in enumerate(COSTLY.items()):
            error = ours(server, {"messages": RIVERS, "chat_template_kwargs": {"case": index, "n": 10**9}})
            assert isinstance(error, ValueError) and named in str(error), case
        assert ours(server, {"messages": RIVERS}) == RIVERS[0]["content"]
