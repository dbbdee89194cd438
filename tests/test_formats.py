"""Each file format gives the pairs that were written to it, within stated limits."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import zipfile
from xml.sax.saxutils import escape

import datasets
import openpyxl
import polib
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from postnorm import PostNormError
from postnorm.data.columns import ReadOptions
from postnorm.data.formats.table import FUZZY, UNTRANSLATED
from postnorm.data.readers import load_pairs
from postnorm.text.lines import normalize_text


def write_delimited(path, pairs, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows([("source", "target"), *pairs])


def write_workbook(path, pairs):
    workbook = openpyxl.Workbook()
    for row in [("English", "German"), *pairs]:
        workbook.active.append(row)
    for cells in workbook.active.iter_rows():
        for cell in cells:
            cell.data_type = "s"
    workbook.save(path)


def write_catalog(path, pairs):
    catalog = polib.POFile(wrapwidth=20)
    catalog.metadata = {"Content-Type": "text/plain; charset=UTF-8"}
    catalog.extend(polib.POEntry(msgid=source, msgstr=target) for source, target in pairs)
    catalog.save(str(path))


def write_xml(template, unit_template):
    def write(path, pairs):
        units = "".join(unit_template.format(escape(source), escape(target)) for source, target in pairs)
        path.write_text(template.format(units), encoding="utf-8")

    return write


def build_records(pairs):
    return [{"id": index, "en": source, "de": target} for index, (source, target) in enumerate(pairs)]


TMX = '<tmx version="1.4"><header srclang="EN-us"/><body>{}</body></tmx>'
XLIFF_1 = (
    '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="en" target-language="de">'
    "<body>{}</body></file></xliff>"
)
XLIFF_2 = '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en" trgLang="de"><file>{}</file></xliff>'
WRITERS = {
    "a.csv": write_delimited,
    "semicolons.csv": lambda path, pairs: write_delimited(path, pairs, delimiter=";"),
    "a.tsv": lambda path, pairs: write_delimited(path, pairs, delimiter="\t"),
    "quoted.tsv": lambda path, pairs: write_delimited(path, pairs, delimiter="\t", quoting=csv.QUOTE_ALL),
    "a.jsonl": lambda path, pairs: path.write_text("\n".join(map(json.dumps, build_records(pairs)))),
    "a.json": lambda path, pairs: path.write_text(json.dumps(build_records(pairs), indent=2)),
    "a.parquet": lambda path, pairs: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(build_records(pairs)), path),
    "a.xlsx": write_workbook,
    "a.po": write_catalog,
    "a.tmx": write_xml(
        TMX, '<tu><tuv xml:lang="de"><seg>{1}</seg></tuv><tuv xml:lang="en-US"><seg>{0}</seg></tuv></tu>'
    ),
    "1.xlf": write_xml(XLIFF_1, "<trans-unit><source>{}</source><target>{}</target></trans-unit>"),
    "2.xlf": write_xml(XLIFF_2, "<unit><segment><source>{}</source><target>{}</target></segment></unit>"),
    "bars.txt": lambda path, pairs: path.write_text(
        "".join(f"{normalize_text(source)} ||| {normalize_text(target)}\n" for source, target in pairs), "utf-8"
    ),
}
FRAGMENTS = ["a", "Bé", "語", "😀", " ", "\t", "\n", '"', '""', ",", ";", "\\", "<b>", "&", "#", "=", "'", "null", "07"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join).filter(str.strip)
PAIRS = [("Good day.", "Guten Tag."), ("Thanks, Al.", "Danke schön."), ("Run!", "Lauf!")]


@pytest.fixture
def load_content(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_pairs(tmp_path / name, ReadOptions(**options))

    return load


@pytest.mark.parametrize("name", WRITERS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=8))
def test_random_pairs_are_read_back(tmp_path, name, pairs):
    WRITERS[name](tmp_path / name, pairs)
    assert load_pairs(tmp_path / name).pairs == [tuple(map(normalize_text, pair)) for pair in pairs]


def compress_zstd(content):
    return pytest.importorskip("compression.zstd").compress(content)


@pytest.mark.parametrize(
    ("extension", "compress"),
    [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress), (".zst", compress_zstd)],
)
def test_every_format_may_be_compressed(tmp_path, load_content, extension, compress):
    for name, write in WRITERS.items():
        write(tmp_path / name, PAIRS)
        compressed = compress((tmp_path / name).read_bytes())
        assert load_content(name + extension, compressed).pairs == PAIRS, name
        with pytest.raises(PostNormError, match="truncated or corrupt"):
            load_content(name + extension, compressed[:-12])


def test_a_zip_file_holds_one_data_file(load_content):
    def build_archive(*names):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name in names:
                archive.writestr(name, "en,de\nGood day.,Guten Tag.\n")
        return buffer.getvalue()

    assert load_content("a.zip", build_archive("d/a.csv", "__MACOSX/d/._a.csv", "README.txt")).pairs == PAIRS[:1]
    with pytest.raises(PostNormError, match="holds 2 data files"):
        load_content("a.zip", build_archive("a.csv", "b.csv"))


ABLE = [("ABLE", "EY B AH L"), ("ABLE", "EY B L"), ("CAT", "K AE T")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("cmudict-0.7b", ";;; a comment\nABLE  EY B AH L\nABLE(2)  EY B L\nCAT  K AE T\n", ABLE),
        ("a.dict", "# a comment\nABLE EY B AH L # place name\nABLE(2) EY B L\nCAT K AE T\n", ABLE),
        ("a.dict", "#HASH  K AE T\n#todo later\nCAT  K AE T\n", [("#HASH", "K AE T"), ("CAT", "K AE T")]),
        ("lexiconp.txt", "<unk> 1.0 spn\nABLE 1.0 EY B AH L\nABLE 0.5 EY B L #1\nCAT 1 K AE T\n", ABLE),
        ("mfa.txt", "ABLE\t0.9\t0.1\t1.0\t1.0\tEY B AH L\nABLE\tEY B L\nCAT\t1\t0.2\t1\t1.0\tK AE T\n", ABLE),
        ("a.tsv", "ABLE\tEY B AH L\nABLE(2)\tEY B L\nCAT\tK AE T\n", ABLE),
        (
            "en_US.txt",
            "able\t/ˈeɪbəl/, /ˈeɪbl/\na la\t/ɑ lə/\n",
            [("able", "ˈeɪbəl"), ("able", "ˈeɪbl"), ("a la", "ɑ lə")],
        ),
        (
            "tabs.txt",
            "ox\ta\tks\nI\tay\ncat\tk\ta\tt\ncats\tk\ta\tt\ts\n",
            [("ox", "a ks"), ("I", "ay"), ("cat", "k a t"), ("cats", "k a t s")],
        ),
        ("a.csv", 'word,ipa,rank\nable,"/ˈeɪbəl/, /ˈeɪbl/",7\n', [("able", "ˈeɪbəl"), ("able", "ˈeɪbl")]),
        ("sampa.dict", "un 9 ~\neux 2\n", [("un", "9 ~"), ("eux", "2")]),
    ],
)
def test_lexicons(load_content, name, content, expected):
    assert load_content(name, content).pairs == expected


def test_lexicon_cleaning_can_be_turned_off(load_content):
    assert load_content("a.tsv", "able\t/ˈeɪbl/\n", clean_lexicons=False).pairs == [("able", "/ˈeɪbl/")]
    assert load_content("a.tsv", "CAT(2)\tK AE T\n", clean_lexicons=False).pairs == [("CAT(2)", "K AE T")]


def test_a_catalog_gives_plural_forms_and_skips_unfinished_entries(load_content):
    content = r"""
msgid ""
msgstr ""
"Language: de_DE\n"
"Content-Type: text/plain; charset=ISO-8859-1\n"
"Plural-Forms: nplurals=2; plural=n != 1;\n"

msgid "%d door"
msgid_plural "%d doors"
msgstr[0] "%d Tür"
msgstr[1] "%d Türen"

#, fuzzy
msgid "Open"
msgstr "Zu"

msgid "Close"
msgstr ""

#~ msgid "Old"
#~ msgstr "Alt"
"""
    loaded = load_content("de.po", content.encode("latin-1"))
    assert loaded.pairs == [("%d door", "%d Tür"), ("%d doors", "%d Türen")]
    assert (loaded.skipped, loaded.languages) == ({FUZZY: 1, UNTRANSLATED: 1}, (None, "de_de"))


def test_xliff_keeps_inline_codes_and_skips_unfinished_units(load_content):
    units = """
        <trans-unit><source><g id="1">Hi</g> <x id="2"/><x id="3" equiv-text="{n}"/></source>
          <target><bpt id="1">&lt;b></bpt>Hallo<ept id="1">&lt;/b></ept></target>
          <alt-trans><source>no</source><target>nein</target></alt-trans></trans-unit>
        <trans-unit><source>One. Two.</source>
          <seg-source><mrk mtype="seg" mid="1">One.</mrk> <mrk mtype="seg" mid="2">Two.</mrk></seg-source>
          <target><mrk mtype="seg" mid="1">Eins.</mrk> <mrk mtype="seg" mid="2"/></target></trans-unit>
        <trans-unit><source>a</source><target state="needs-review-translation">b</target></trans-unit>
        <trans-unit><source>a</source><target state="new">a</target></trans-unit>
        <group translate="no"><trans-unit/><trans-unit><source>a</source><target>a</target></trans-unit></group>"""
    loaded = load_content("a.xlf", XLIFF_1.replace("{}", units))
    assert loaded.pairs == [('<g id="1">Hi</g> <x id="2"/>{n}', "<b>Hallo</b>"), ("One.", "Eins.")]
    assert loaded.skipped == {UNTRANSLATED: 2, FUZZY: 1, "as not to be translated": 2}


def build_tmx(doctype="", **segments):
    variants = "".join(f'<tuv xml:lang="{language}"><seg>{text}</seg></tuv>' for language, text in segments.items())
    return doctype + TMX.format(f"<tu>{variants}</tu>")


@pytest.mark.parametrize("encoding", ["UTF-16", "ISO-8859-1"])
def test_xml_follows_its_declared_encoding(load_content, encoding):
    content = build_tmx(f'<?xml version="1.0" encoding="{encoding}"?>', en="door", de="Tür")
    assert load_content("a.tmx", content.encode(encoding)).pairs == [("door", "Tür")]


def test_a_multilingual_tmx_needs_its_target(load_content):
    content = build_tmx(fr="porte", en="door", de="Tür")
    with pytest.raises(PostNormError, match="--source_column en --target_column de"):
        load_content("a.tmx", content)
    assert load_content("a.tmx", content, target_column="German").pairs == [("door", "Tür")]


def test_an_external_entity_is_never_read(load_content, tmp_path):
    (tmp_path / "private.txt").write_text("private text")
    doctype = f'<!DOCTYPE tmx [<!ENTITY outside SYSTEM "{(tmp_path / "private.txt").as_uri()}">]>'
    with pytest.raises(PostNormError, match="outside") as error:
        load_content("a.tmx", build_tmx(doctype, en="&outside;", de="b"))
    assert "private text" not in str(error.value)
    assert load_content("a.tmx", build_tmx('<!DOCTYPE tmx SYSTEM "tmx14.dtd">', en="a", de="b")).pairs == [("a", "b")]


def test_a_workbook_with_several_tables_needs_its_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for sheet in (workbook.active, workbook.create_sheet("Numbers")):
        for row_number, row in enumerate([("source", "target"), (7, "seven"), (1.5, sheet.title)], 3):
            for column_number, value in enumerate(row, 2):
                sheet.cell(row_number, column_number, value)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(PostNormError, match="'Sheet', 'Numbers'"):
        load_pairs(tmp_path / "a.xlsx")
    loaded = load_pairs(tmp_path / "a.xlsx", ReadOptions(dataset_config="Numbers"))
    assert (loaded.pairs, loaded.row_numbers) == ([("7", "seven"), ("1.5", "Numbers")], [4, 5])


NESTED_ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
REFUSED_FILES = {
    "long.tsv": (lambda: "a\tb\n" + "x" * (2**24 + 1), "line 2: over the limit"),
    "deep.jsonl": (lambda: '{"en": ' + "[" * 101 + "]" * 101 + "}\n", "limit of 100 levels"),
    "deep.json": (lambda: "[" * sys.getrecursionlimit() * 200, "limit of 100 levels"),
    "deep.tmx": (lambda: build_tmx(en="<hi>" * 300 + "</hi>" * 300, de="b"), "parser limit"),
    "entities.tmx": (
        lambda: build_tmx(f'<!DOCTYPE tmx [<!ENTITY e0 "a">{NESTED_ENTITIES}]>', en="&e9;"),
        "parser limit",
    ),
    "dense.tsv.gz": (lambda: gzip.compress(b"a\tb\n" * 2**20) * 70, "expands to over 256 MiB"),
    "strings.xml": (lambda: "<resources><string>a</string></resources>", "<resources>.*TMX, XLIFF"),
    "a.docx": (lambda: "PK", "does not read this format"),
    "a.po": (lambda: "not a catalog\n", "not a valid gettext catalog"),
}


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_input_past_a_limit_or_in_another_format_is_refused(load_content, name):
    build_content, message = REFUSED_FILES[name]
    with pytest.raises(PostNormError, match=message):
        load_content(name, build_content())


def test_a_long_csv_cell_is_read_and_the_process_wide_limit_is_restored(load_content):
    limit = csv.field_size_limit()
    assert load_content("a.csv", f"source,target\n{'x' * 140_000},b\n").pairs == [("x" * 140_000, "b")]
    assert csv.field_size_limit() == limit


def test_only_the_requested_split_and_config_of_a_hub_data_set_are_read(hub):
    for config_name, pairs in (("short", PAIRS[:1]), ("long", PAIRS)):
        split = datasets.Dataset.from_list(build_records(pairs))
        datasets.DatasetDict(train=split, test=split).push_to_hub("user/two-configs", config_name)
    files = hub.repos["dataset", "user/two-configs"]
    files.update({name: b"fails if it is read" for name in files if "/train-" in name})
    assert load_pairs("user/two-configs:long").pairs == PAIRS
    assert load_pairs("user/two-configs", ReadOptions(dataset_config="short")).pairs == PAIRS[:1]
    with pytest.raises(PostNormError, match="no 'validation' split"):
        load_pairs("user/two-configs:long", split="validation")


def test_a_hub_data_set_that_needs_a_script_is_refused(hub):
    hub.repos["dataset", "user/scripted"] = {"scripted.py": b"import datasets\n"}
    with pytest.raises(PostNormError, match="needs a loading script"):
        load_pairs("user/scripted")
