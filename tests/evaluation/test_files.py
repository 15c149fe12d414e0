import csv
import io
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.evaluation import Case, CasesError, load_cases

CLEAN = [Case("Open, today?", "no", "a"), Case("Café", "007", "b")]
ROWS = 'a,"Open, today?",no\nb,Café,007\n'
A, B = '{"id": "a", "input": "Open, today?", "expected": "no"}', '{"id": "b", "input": "Café", "expected": "007"}'
YAML = "- id: a\n  input: Open, today?\n  expected: no\n- id: b\n  input: Café\n  expected: 007\n"


@pytest.fixture
def load(tmp_path):
    def load(suffix, text, **settings):
        (path := tmp_path / f"cases.{suffix}").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_cases(path, **settings)

    return load


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", "id,input,expected\n" + ROWS),
        ("CSV", "\ufeff ID , Question,Expected Output\r\n" + ROWS.replace("\n", "\r\n")),
        ("csv", "sep=;\nid;input;expected\na;Open, today?;no\nb;Café;007"),
        ("tsv", "id\tinput\texpected\ra\tOpen, today?\tno\rb\tCafé\t007\r"),
        ("csv", "id|input|expected\na|Open, today?|no\nb|Café|007\n"),
        ("csv", 'Our "best cases,,\nQuestion,,\n\nid,input,expected\n,,\n' + ROWS + "\n , ,\nid,input,expected\n"),
        ("csv", "id,input,expected\n" + ROWS.replace("\n", ",\n")),
        ("csv", ',id, input, expected,\n,a, "Open, today?", no,\n,b, Café, 007,\n'),
        ("jsonl", f"\ufeff{A}\r\n\r\n{B}"),
        ("jsonl", json.dumps([json.loads(A), json.loads(B)], indent=2)),
        ("json", json.dumps({"cases": [json.loads(A), json.loads(B)]}, indent=2)),
        ("jsonl", f"# Ours\n{A},\n// and\n{B}\n"),
        ("csv", f"```csv\nid,input,expected\n{ROWS}```\n"),
        ("yaml", f"```yaml\n{YAML}```"),
        ("yaml", YAML),
        ("yml", "\ufeff---\nname: Ours\nCases:  # two\n" + YAML.replace("input", "Input").replace("\n", "\r\n")),
        ("yaml", f"{A}\n---\n{B}\n---\n"),
        ("yaml", "- &a {id: a, input: 'Open, today?', expected: no}\n- {<<: *a, id: b, input: Café, expected: 007}"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, suffix, text):
    assert load(suffix, text) == CLEAN


@pytest.mark.parametrize("written", ["no", "On", "true", "007", "12", "1.10", "1e3", "0x1F", "2024-01-02", "12:30"])
def test_yaml_keeps_the_text_that_was_written(load, written):
    [case] = load("yaml", f"- input: {written}\n  expected: {written}\n")
    assert (case.input, case.expected) == (written, written)


def test_inside_yaml_data_only_what_json_would_write_is_a_value(load):
    [case] = load("yaml", "- input: {a: 12, b: true, c: 007, d: no, e: '12', f: 1.5, g: 1.50, h: null}")
    assert case.input == {"a": 12, "b": True, "c": "007", "d": "no", "e": "12", "f": 1.5, "g": "1.50", "h": None}


def test_csv_cells_hold_tools_long_contexts_and_metadata(load):
    text = f'input,tools,context,Topic\nq,"a, b",{"x" * 200_000},t\nq,none,,\nq,"[{{""name"": ""a""}}]",,\nq,,,'
    cases = load("csv", text)
    assert [case.tools for case in cases] == [["a", "b"], [], [{"name": "a"}], None]
    assert (len(cases[0].context), cases[0].metadata) == (200_000, {"topic": "t"})


def test_a_table_inside_a_cell_is_not_taken_for_the_header(load):
    table = "Our FAQ:\n| id | question | answer |\n| 1 | Open? | Yes |"
    assert load("csv", f'input,context\nq,"{table}"\n') == [Case("q", context=table)]


def test_a_column_that_only_resembles_a_field_is_metadata(load):
    assert load("csv", "input,context_id,preference\nq,7,tea\n")[0].metadata == {"context_id": "7", "preference": "tea"}


def test_another_encoding_is_named_and_never_guessed(load):
    data = ("id,input,expected\n" + ROWS).encode("cp1252")
    with pytest.raises(CasesError, match="line 3: This is not utf-8"):
        load("csv", data)
    assert load("csv", data, encoding="cp1252") == CLEAN


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)) + "input: q"


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("csv", 'input,expected\n"two\nlines",a\nHello, you,b\n', "line 4: The row has 3 cells"),
        ("csv", "input,expected,topic\nq,a,t\nHello, you,b,\n", "line 3: The row has 4 cells"),
        ("csv", 'input,expected\nq,a\n"open,b\nq,c\n', "line 3: The quotes do not pair up"),
        ("csv", "input,expected\nq,a\n,b\n", "line 3: The case has no input"),
        ("csv", "input,expected\nq,a\nExported today\n", "line 3: The row has one cell"),
        ("csv", "input,expected,expected\nq,a,b\n", "line 1: Two columns"),
        ("csv", "question,prompt\nq,a\n", "line 2: Both 'question' and 'prompt'"),
        ("csv", "q,a\n", "line 1: There is no header"),
        ("csv", "input\n", "has no cases"),
        ("jsonl", f"{A}\n\n{A}", "line 3: The id 'a' is also on line 1"),
        ("jsonl", f'{A}\n{{"input": "q"\n{B}', "line 2: This is not valid JSON"),
        ("jsonl", f'{A}\n{{"input": "q", "input": "r"}}', "line 2: The key 'input' is given twice"),
        ("jsonl", '{"input": "q", "expcted": "a"}', "line 1: 'expcted' looks like 'expected'"),
        ("jsonl", '{"input": "q", "tools": [{"name": "a", "args": {}}]}', "line 1: tools is a list"),
        ("jsonl", '{"input": "q", "expected_ouput": "a"}', "line 1: 'expected_ouput' looks like"),
        ("json", f'{{"cases": [\n{A},\n{{"id": "c"}}\n]}}', "line 3: The case has no input"),
        ("jsonl", f"{A}\n12", "line 2: A case is a mapping"),
        pytest.param("jsonl", '{"input":' + "[" * 100_000, "line 1: The case is nested too deeply", id="deep-json"),
        pytest.param("yaml", "[" * 1000, "line 1: The case is nested too deeply", id="deep-yaml"),
        pytest.param("yaml", ALIASES, "The aliases expand", id="aliases"),
        ("yaml", YAML + "- input: Café order #1001?\n", "line 7: YAML drops the text"),
        ("yaml", YAML + "  input: another\n", "line 7: The key 'input' is given twice"),
        ("yaml", YAML + "- input: Note: this\n", "line 7: This is not valid YAML"),
        ("yaml", YAML + "- input: !help me\n", "line 7: YAML reads !help as a tag"),
        ("yaml", YAML + "- input: \x07\n", "line 7: This is not valid YAML"),
        ("yaml", YAML + "\ttools: a\n", "line 7: .* tab character"),
        ("yaml", '- input: "open\n\n- input: q\n', "line 1: This is not valid YAML"),
        ("xlsx", "", "ends in one of"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_cause(load, suffix, text, message):
    with pytest.raises(CasesError, match=message):
        load(suffix, text)


TEXT = st.text('ab,;|"\t\n #:-é{', min_size=1).map(str.strip).filter(bool)


@settings(max_examples=50)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_what_a_library_writes_is_read_back(tmp_path_factory, pairs, separator):
    rows, table = [{"input": q, "expected": a} for q, a in pairs], io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("input", "expected"), *pairs])
    texts = {"c.csv": table.getvalue(), "c.yaml": yaml.safe_dump(rows), "c.jsonl": "\n".join(map(json.dumps, rows))}
    for name, text in texts.items():
        (path := tmp_path_factory.getbasetemp() / name).write_bytes(text.encode())
        assert load_cases(path) == [Case(*pair) for pair in pairs]
