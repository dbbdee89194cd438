"""Catalogs, tables and subtitles come back in their own format, with only the filled fields changed."""

import csv
import io
import json
import shutil
import subprocess
from types import SimpleNamespace

import datasets
import openpyxl
import pandas
import polib
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from postnorm import PostNormError, Translator
from postnorm.documents.session import Item, Session, TextResult
from postnorm.documents.wrapping import split_paragraphs
from postnorm.errors import LineError
from postnorm.inference.documents import translate_container, translate_file


class FakeTranslator:
    """Replaces words. It records its input, and flags a text that holds "odd"."""

    languages = ()
    config = SimpleNamespace(source_lang="en", target_lang="de", source_fields=None)

    def __init__(self, **replacements):
        self.replacements, self.lines = replacements, []

    def stream_results(self, lines, **options):
        for line_number, line in enumerate(lines, 1):
            if "overlong" in line:
                raise LineError(line_number, "is too long")
            self.lines += [line] if line else []
            for source, target in self.replacements.items():
                line = line.replace(source, target)
            yield TextResult(line, -0.5, ("repetition",) if "odd" in line else ())


@pytest.fixture
def translate_content(tmp_path):
    """Translates a file in place, and returns its new content."""

    def translate(name, content, translator=None, encoding="utf-8", **options):
        (path := tmp_path / name).write_bytes(content.encode(encoding))
        translate.summary = translate_file(translator or FakeTranslator(dog="Hund"), path, path, **options)
        return path.read_bytes().decode()

    return translate


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog runs\nacross the field.\n", ["A dog runs across the field."]),
        ("She is talking to\nJohn.", ["She is talking to John."]),
        ("One ends.\nAnother starts.", ["One ends.", "Another starts."]),
        ("Name\nAddress", ["Name", "Address"]),
        ("red\ngreen", ["red", "green"]),
        ("the first part\n\nand the second.", ["the first part", "and the second."]),
        ("  -a  list all files\n  -b  be brief\n", ["-a  list all files", "-b  be brief"]),
        ("我们今天去\n公园玩。", ["我们今天去公园玩。"]),
    ],
)
def test_only_wrapped_lines_are_joined(text, expected):
    assert [paragraph.text for paragraph in split_paragraphs(text)] == expected


@given(
    st.lists(st.sampled_from(["ab", "Cd", ".", " ", "\n", "\r\n", "- ", "<i>", "</i>", "語"]), max_size=20),
    st.booleans(),
)
def test_wrapping_a_copy_restores_the_text(fragments, is_subtitle):
    text = "".join(fragments) + "ab"
    assert "".join(paragraph.wrap(paragraph.text) for paragraph in split_paragraphs(text, is_subtitle)) == text


def test_a_translation_is_wrapped_near_the_same_positions():
    (paragraph,) = split_paragraphs("one two three\nfour five six.")
    assert paragraph.wrap("a <b c> dd ee ff gg hh.") == "a <b c> dd\nee ff gg hh."
    assert paragraph.wrap("word") == "word"


def test_repeats_are_translated_once_and_reading_stays_near_writing():
    translator, read_numbers = FakeTranslator(), []
    items = (read_numbers.append(number) or Item(number, [f"text {number % 2}"], number) for number in range(100))
    session = Session("a", lambda lines, _: translator.stream_results(lines))
    for number, results in session.translate_items(items):
        assert (results[0].text, read_numbers[-1]) == (f"text {number % 2}", number)
    assert translator.lines == ["text 0", "text 1"]


CATALOG = r"""# A header comment
msgid ""
msgstr ""
"Language: de\n"
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=2; plural=n != 1;\n"

#: a.c:1
msgid "a kept dog"
msgstr ""
"ein "
"Köter"

#~ msgid "old dog"
#~ msgstr "alt"

#: a.c:2
#, c-format
msgctxt "pets"
msgid "%d dog\n"
msgid_plural "%d dogs\n"
msgstr[0] ""
msgstr[1] "%d Hunde\n"

msgid "the odd \"dog\" runs\nfar away."
msgstr ""
"""
FILLED_ENTRIES = r"""# postnorm: score -0.5000
#: a.c:2
#, fuzzy, c-format
msgctxt "pets"
msgid "%d dog\n"
msgid_plural "%d dogs\n"
msgstr[0] "%d Hund\n"
msgstr[1] "%d Hunde\n"

# postnorm: score -0.5000; repetition
#, fuzzy
msgid "the odd \"dog\" runs\nfar away."
msgstr ""
"the odd \"Hund\" runs\n"
"far away."
"""


@pytest.mark.parametrize("terminator", ["\n", "\r\n"])
def test_a_catalog_is_filled_and_nothing_else_changes(translate_content, terminator):
    expected = (CATALOG.partition("#: a.c:2")[0] + FILLED_ENTRIES).replace("\n", terminator)
    assert translate_content("de.po", CATALOG.replace("\n", terminator)) == expected
    assert str(translate_content.summary) == "2 translated, 1 kept, 1 flagged (at line 25)"
    assert translate_content("de.po", expected) == expected


def test_a_template_gets_the_header_that_it_needs(translate_content, tmp_path):
    template = CATALOG.replace("Language: de", "Language: ").replace("UTF-8", "CHARSET").replace("Köter", "x")
    template = template.replace("nplurals=2; plural=n != 1;", "nplurals=INTEGER; plural=EXPRESSION;")
    catalog = polib.pofile(translate_content("a.pot", template, target_lang="pl"))
    assert (catalog.metadata["Language"], catalog.encoding, len(catalog[2].msgstr_plural)) == ("pl", "UTF-8", 3)
    if shutil.which("msgfmt"):
        subprocess.run(["msgfmt", "--check", "--use-fuzzy", "-o", tmp_path / "a.mo", tmp_path / "a.pot"], check=True)


def test_a_catalog_becomes_utf8_if_its_charset_cannot_hold_the_output(translate_content):
    content = translate_content("de.po", CATALOG.replace("UTF-8", "ISO-8859-1"), FakeTranslator(dog="犬"), "latin-1")
    assert "charset=UTF-8" in content and "Köter" in content and "%d 犬" in content


def test_an_output_that_breaks_a_format_string_is_not_written(translate_content):
    entry = polib.pofile(translate_content("de.po", CATALOG, FakeTranslator(**{"%d": "%s"})))[2]
    assert (entry.msgstr_plural[0], entry.fuzzy, entry.tcomment) == (
        "",
        False,
        "postnorm: score -0.5000; broken_markup",
    )
    assert translate_content.summary.unfilled_count == 1


XLIFF_1 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" version="1.2"><file source-language="en"><body>
  <!-- a comment -->
  <trans-unit id="1"><source>a <g id="1">dog</g> &amp; <ph id="2">dog</ph></source>{}</trans-unit>
  <trans-unit id="2"><source>dog</source><target>Köter</target></trans-unit>
  <trans-unit id="3" translate="no"><source>dog</source></trans-unit>
  <trans-unit id="4"><source>dog</source>{}</trans-unit>
  <trans-unit id="5"><source>A. dog</source><seg-source><mrk mtype="seg" mid="1">A.</mrk> <mrk mtype="seg" mid="2">dog</mrk></seg-source>{}</trans-unit>
</body></file></xliff>"""  # noqa: E501


def canonicalize_xml(content):
    return etree.tostring(etree.fromstring(content.encode()), method="c14n")


def test_xliff_1_targets_are_filled_with_their_inline_codes(translate_content):
    target = '<target state="needs-review-translation" state-qualifier="mt-suggestion">{}</target>'
    note = '<note from="postnorm">postnorm: score -0.5000</note>'
    expected = XLIFF_1.replace('="en"', '="en" target-language="de"').format(
        target.format('a <g id="1">Hund</g> &amp; <ph id="2">dog</ph>') + note,
        target.format("Hund") + note,
        target.format('<mrk mtype="seg" mid="1">A.</mrk> <mrk mtype="seg" mid="2">Hund</mrk>') + note * 2,
    )
    content = translate_content("a.xlf", XLIFF_1.format("", '<target state="new">dog</target>', ""))
    assert canonicalize_xml(content) == canonicalize_xml(expected)
    assert str(translate_content.summary) == "4 translated, 1 kept, 0 flagged"


def test_xliff_2_segments_are_filled_unless_a_code_is_lost(translate_content):
    template = (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de"><file><unit id="1">{}'
        '<segment{}><source>dog<ph id="1"/></source>{}</segment></unit></file></xliff>'
    )
    notes = '<notes><note category="postnorm">postnorm: score -0.5000{}</note></notes>'
    state = ' state="translated" subState="postnorm:needs-review"'
    expected = template.format(notes.format(""), state, '<target>Hund<ph id="1"/></target>')
    assert canonicalize_xml(translate_content("a.xlf", template.format("", "", ""))) == canonicalize_xml(expected)
    content = translate_content("a.xlf", template.format("", "", ""), FakeTranslator(code1="x"))
    assert canonicalize_xml(content) == canonicalize_xml(template.format(notes.format("; broken_markup"), "", ""))


def test_xliff_start_and_end_codes_reach_the_model_as_a_pair(translate_content):
    inline = '<bpt id="1">[</bpt><g id="2">{}<x id="3"/></g><ept id="1">]</ept>'
    translator = FakeTranslator(dog="Hund")
    content = f"<xliff><trans-unit><source>{inline.format('dog')}</source></trans-unit></xliff>"
    assert f">{inline.format('Hund')}</target>" in translate_content("a.xlf", content, translator)
    assert translator.lines == ["<code1><code2>dog<code4/></code2></code1>"]


def test_subtitles_keep_their_numbers_times_and_styling(translate_content):
    content = (
        "\ufeff7\r\n00:00:01,000 --> 00:00:02,500\r\n{\\an8}<i>The dog runs\r\nFar away.</i>\r\n\r\n"
        "9\r\n00:00:03,000 --> 00:00:04,000 X1:40\r\n- A dog?\r\n- Yes\r\n"
    )
    translator = FakeTranslator(dog="Hund")
    assert translate_content("a.srt", content, translator) == content.replace("dog", "Hund")
    assert translator.lines == ["The dog runs Far away.", "A dog?", "Yes"]


def test_webvtt_gets_a_note_for_each_cue(translate_content):
    template = "WEBVTT\n\nNOTE a dog\n\n{}dog-1\n00:01.000 --> 00:02.000 line:0\n<v dog>a {}\n\nNOTE dog\n"
    expected = template.format("NOTE postnorm: score -0.5000\n\n", "Hund")
    assert translate_content("a.vtt", template.format("", "dog")) == expected


def test_csv_rows_are_copied_and_extended(translate_content):
    content = '\ufeffsku;description;price\r\n007;"a dog; an odd\none too.";1,50\r\n\r\n"008";;2\r\n009;dog'
    assert translate_content("a.csv", content, source_column="description") == (
        "\ufeffsku;description;price;translation;translation_score;translation_flags\r\n"
        '007;"a dog; an odd\none too.";1,50;"a Hund; an odd\none too.";-0.5;repetition\r\n\r\n'
        '"008";;2;;;\r\n009;dog;;Hund;-0.5;'
    )


def test_only_the_empty_cells_of_an_existing_column_are_filled(translate_content):
    content = translate_content("a.tsv", 'en\tde\n"dog\t\ndog\tKöter\n', target_column="de")
    assert content == 'en\tde\tde_score\tde_flags\n"dog\t"Hund\t-0.5\t\ndog\tKöter\t\t\n'
    assert translate_content("a.tsv", content, target_column="de") == content


@given(st.lists(st.lists(st.text('ab ,"\n\t', max_size=6), min_size=2, max_size=2), min_size=1, max_size=5))
def test_random_csv_tables_keep_their_cells(tmp_path_factory, rows):
    path, output = tmp_path_factory.getbasetemp() / "random.csv", io.BytesIO()
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["key", "text"], *rows])
    translate_file(FakeTranslator(), path, output, source_column="text")
    _, *output_rows = csv.reader(io.StringIO(output.getvalue().decode(), newline=""))
    assert [row[:2] for row in output_rows] == rows
    assert ["".join(row[2:3]).split() for row in output_rows] == [text.split() for _, text in rows]


def test_json_lines_records_are_copied_and_extended(translate_content):
    content = translate_content("a.jsonl", '{"price":1.50,"text":"dog"}\n\n{"price":2,"text":null}\n')
    assert content == (
        '{"price":1.50,"text":"dog", "translation": "Hund", "translation_score": -0.5, "translation_flags": ""}\n\n'
        '{"price":2,"text":null, "translation": null, "translation_score": null, "translation_flags": null}\n'
    )
    nested = json.loads(translate_content("a.jsonl", '{"translation": {"en": "dog"}}\n'))
    assert nested == {"translation": {"en": "dog", "de": "Hund", "de_score": -0.5, "de_flags": ""}}


def test_parquet_columns_keep_their_types(tmp_path):
    table = pyarrow.table({"id": pyarrow.array([1, 2], pyarrow.int8()), "text": ["dog", None]})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    for _ in range(2):
        translate_file(FakeTranslator(dog="Hund"), path, path, source_column="text")
        output = pyarrow.parquet.read_table(path)
        assert output.select(["id", "text"]).equals(table)
        assert output.to_pydict()["translation"] == ["Hund", None] and output.num_columns == 5


def test_a_spreadsheet_output_is_never_a_formula(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("sku", "text", "price"), ("007", "dog", 1.5, "=C2*2")]:
        workbook.active.append(row)
    workbook.save(path := tmp_path / "a.xlsx")
    translate_file(FakeTranslator(dog="=1+1"), path, path, source_column="text")
    header, cells = openpyxl.load_workbook(path).active.iter_rows()
    assert [cell.value for cell in cells] == ["007", "dog", 1.5, "=C2*2", "=1+1", -0.5, None]
    assert (header[4].value, cells[3].data_type, cells[4].data_type) == ("translation", "f", "s")


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.docx", "PK", {}, "cannot be written back"),
        ("a.json", '[{"text": "a"}]', {}, "not JSON Lines"),
        ("a.csv", "name,blurb\nred hat,a hat\nblue cap,a cap\n", {}, "--source_column"),
        ("a.csv", "id,text\n1,fine\n2,overlong\n", {}, "line 3 is too long"),
        ("fr.po", CATALOG.replace("Language: de", "Language: fr"), {}, "for the language 'fr'"),
        ("de.po", CATALOG, {"source_column": "1"}, "is for tables"),
        ("de.po", CATALOG, {"n_best": 2}, "lines of text"),
        ("a.srt", "no cues\n", {}, "no subtitle cue"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_a_refused_file_is_left_as_it_was(translate_content, tmp_path, name, content, options, message):
    with pytest.raises(PostNormError, match=message):
        translate_content(name, content, **options)
    assert {path.name: path.read_text("utf-8") for path in tmp_path.iterdir()} == {name: content}


def test_containers_keep_their_shape_and_missing_values():
    translator, frame = FakeTranslator(dog="Hund"), pandas.DataFrame({"dog": ["dog", None], "n": [1, 2]}, index=[7, 3])
    expected = pandas.Series(["Hund", None], index=[7, 3], name="dog")
    pandas.testing.assert_series_equal(translate_container(translator, frame["dog"]), expected)
    pandas.testing.assert_frame_equal(translate_container(translator, frame[["dog"]]), expected.to_frame())
    with pytest.raises(PostNormError, match="source_column"):
        translate_container(translator, frame)
    extended = translate_container(translator, frame, source_column="dog", target_column="de")
    assert list(extended.columns) == ["dog", "n", "de", "de_score", "de_flags"] and extended["de"][7] == "Hund"

    columns = {"dog": ["dog", None], "translation": ["Hund", None], "translation_score": [-0.5, None]}
    columns["translation_flags"] = ["", None]
    dataset = datasets.Dataset.from_dict({"dog": ["dog", None]})
    assert translate_container(translator, {"dog": ["dog", None]}) == columns
    assert translate_container(translator, dataset).to_dict() == columns
    for batched in (True, False):
        assert dataset.map(lambda rows: translate_container(translator, rows), batched=batched).to_dict() == columns


def test_the_command_fills_a_table_in_place_and_prints_a_summary(command, trained, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,word\n1,face\n2,\n")
    code, stdout, stderr = command("translate", trained, "--input", path, "--output", path, "--source_column", "word")
    assert (code, stdout) == (0, "") and "1 translated, 0 kept, 0 flagged" in stderr
    assert [row["translation"] for row in csv.DictReader(path.read_text().splitlines())] == ["FACE", ""]
    assert "cannot be" in command("translate", trained, "--input", path, "--output", tmp_path / "a.xlsx")[2]


def test_a_translator_takes_containers_and_missing_values(trained):
    translator = Translator.from_pretrained(trained)
    assert translator.translate(["face", None]) == ["FACE", None] and translator.translate(None) is None
    assert translator.translate(pandas.DataFrame({"bad": ["face"]}))["bad"].tolist() == ["FACE"]
    dataset = datasets.Dataset.from_dict({"id": [1, 2], "word": ["face", None]})
    translated = dataset.map(translator.translate, batched=True, fn_kwargs={"source_column": "word"})
    assert list(translated["translation"]) == ["FACE", None] and translated[0]["translation_score"] < 0
