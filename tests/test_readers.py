"""Tables as people save them give the pairs that they meant, or a message that names the cause."""

import gzip
import json
import sys
import unicodedata

import datasets
import pandas
import pytest
from helpers import make_capital_pairs, run_program, write_pairs

from postnorm import PostNormError
from postnorm.data import corpus as corpus_module
from postnorm.data.columns import ReadOptions
from postnorm.data.corpus import Corpus
from postnorm.data.mixture import Mixture
from postnorm.data.pair_stream import EMPTY_SIDE
from postnorm.data.readers import load_pairs
from postnorm.text.lines import read_lines

PAIRS = [("A cat, a dog.", "Kätzchen, Hund."), ("null", "nan"), ("NA", "007")]
TSV = "A cat, a dog.\tKätzchen, Hund.\nnull\tnan\nNA\t007\n"
CSV = '"A cat, a dog.","Kätzchen, Hund."\nnull,nan\nNA,007\n'


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def format_table(row, header=""):
    return header + "".join(row.format(s=source, t=target, n=n) for n, (source, target) in enumerate(PAIRS))


@pytest.fixture
def load_files(tmp_path):
    def load(files, **options):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Corpus.load([tmp_path / name for name in files], "train", ReadOptions(**options))

    return load


EQUIVALENT_FILES = {
    "plain.tsv": TSV,
    "plain.csv": CSV,
    "no-ending": TSV,
    "CAPITALS.CSV": CSV,
    "zipped.tsv.gz": gzip.compress(TSV.encode(), mtime=0),
    "zipped.csv.GZ": gzip.compress(CSV.encode(), mtime=0),
    "bom-header.tsv": "\ufeffsource\ttarget\n" + TSV,
    "bom.tsv": "\ufeff" + TSV,
    "crlf.tsv": TSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "no-final-newline.tsv": TSV.rstrip(),
    "decomposed.tsv": unicodedata.normalize("NFD", TSV),
    "spaces.tsv": TSV.replace(" ", "\u00a0").replace("\t", " \t "),
    "empty-rows.tsv": "\n" + TSV.replace("\n", "\n\n  \n\t\n"),
    "attribution.tsv": format_table("{s}\t{t}\tCC-BY #{n}\n"),
    "trailing-tab.tsv": format_table("{s}\t{t}\t\n"),
    "codes.tsv": "en\tde-DE\n" + TSV,
    "languages.csv": "English,German\n" + CSV,
    "header-case.tsv": " Source Text \tTARGET\n" + TSV,
    "reordered.tsv": format_table("{n}\t{t}\t{s}\tx\n", "id\ttarget\tsource\treviewer\n"),
    "pandas-index.csv": format_table('{n},"{s}","{t}"\n', ",en,de\n"),
    "title.tsv": "My corpus\nsource\ttarget\n" + TSV,
    "title-no-header.tsv": "My corpus\t\n\n" + TSV,
    "title.csv": "My corpus,\n,\nsource,target\n" + CSV,
    "semicolons.csv": format_table("{s};{t}\n"),
    "excel.csv": format_table("{s};{t}\n", "sep=;\n"),
    "tabs.csv": TSV,
    "commas.tsv": "source,target\n" + CSV,
    "spaced.csv": format_table('"{s}", "{t}"\n'),
    "quoted.tsv": format_table('"{s}"\t"{t}"\n'),
    "flat.jsonl": format_json_lines({"target": t, "id": 1, "source": s} for s, t in PAIRS) + "\n \n",
    "row-numbers.tsv": format_table("{n}\t{s}\t{t}\n"),
    "keys.tsv": format_table("s00{n}\t{s}\t{t}\n"),
    "dotted-keys.tsv": format_table("menu.item_{n}x\t{s}\t{t}\n"),
    "pandas-unknown-names.csv": format_table('{n},"{s}","{t}"\n', ",Frage,Antwort\n"),
    "pandas-no-names.csv": format_table('{n},"{s}","{t}"\n', ",0,1\n"),
    "numbered.csv": format_table('{n},"{s}","{t}"\n', "No,Word,Meaning\n"),
    "three-letter-code.tsv": "en\thau\n" + TSV,
    "language-names.tsv": "English\tYoruba\n" + TSV,
    "native-names.csv": "日本語,英語\n" + CSV,
    "snake-case.tsv": "text_en\ttext_de\n" + TSV,
    "translation-first.tsv": format_table("{t}\t{s}\n", "translation\ttext\n"),
    "language-columns.tsv": format_table("eng\tdeu\t{s}\t{t}\n"),
    "sentence-ids.tsv": format_table("1{n}\t{s}\t4{n}\t{t}\n"),
    "corpus-label.tsv": format_table("corpus_a\t{s}\t{t}\n"),
    "provenance.tsv": format_table("wiki\t{s}\t{t}\n", "source\ten\tde\n"),
    "scores.tsv": format_table("1.0{n}\t{s}\t{t}\n"),
    "comment.tsv": "# exported today\n" + TSV,
    "bars.txt": format_table("{s} ||| {t}\n"),
    "array.json": json.dumps([{"en": s, "de": t} for s, t in PAIRS], indent=1),
    "array-of-lists.json": json.dumps(PAIRS),
    "wrapped.json": json.dumps({"version": 1, "data": [{"en": s, "de": t} for s, t in PAIRS]}),
    "columns.json": json.dumps(dict(zip(("en", "de"), zip(*PAIRS, strict=True), strict=True))),
    "json-lines.txt": format_json_lines({"en": s, "de": t} for s, t in PAIRS),
    "hub.jsonl": format_json_lines({"id": 1, "translation": {"en": s, "de": t}} for s, t in PAIRS),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_form_gives_the_same_pairs(load_files, name):
    corpus = load_files({name: EQUIVALENT_FILES[name]})
    assert list(corpus.iter_pairs()) == PAIRS
    assert corpus.skipped == {}
    assert corpus.fingerprint == Corpus.load(PAIRS, "train", ReadOptions()).fingerprint


def test_parquet_and_datasets(tmp_path):
    data = datasets.Dataset.from_list([{"translation": {"de": t, "en": s}} for s, t in PAIRS])
    data.to_parquet(tmp_path / "pairs.parquet")
    for source in (data, tmp_path / "pairs.parquet"):
        corpus = Corpus.load(source, "train", ReadOptions(source_column="en"))
        assert (list(corpus.iter_pairs()), list(corpus.languages)) == (PAIRS, ["en", "de"])


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Wort\tLaut\n" + TSV, {"header": 1}),
        ("Wort\tLaut\n" + TSV, {"source_column": "wort", "target_column": "Laut"}),
        ("exported\ttoday\n\nsource\ttarget\n" + TSV, {"header": 3}),
        (format_table("{n}\t{t}\t{s}\n"), {"source_column": "3", "target_column": "2"}),
        (format_table("{t}\t{s}\n", "de\ten\n"), {"source_lang": "en", "target_lang": "de"}),
        (format_table("{t}\t{s}\n", "source\ttarget\n"), {"source_column": "target"}),
    ],
)
def test_options_settle_the_layout(load_files, content, options):
    assert list(load_files({"pairs.tsv": content}, **options).iter_pairs()) == PAIRS


def test_words_that_look_like_a_header_can_be_pairs(load_files):
    assert len(load_files({"pairs.tsv": "en\tde\n" + TSV}, header=0)) == 4
    assert len(load_files({"pairs.tsv": TSV + "no\tne\n"})) == 4
    assert len(load_files({"pairs.tsv": "no, so, it is\tx\n" + TSV})) == 4
    assert len(load_files({"pairs.tsv": "it\tit\n" + TSV})) == 4


def test_unicode_line_separators_do_not_end_a_record(load_files):
    corpus = load_files({"a.en": "a\u2028b\x85c\x0cd\r\ne\r\n", "a.de": "1\n2\n\n"})
    assert list(corpus.iter_pairs()) == [("a b c d", "1"), ("e", "2")]
    assert list(corpus.languages) == ["en", "de"]


def test_an_empty_side_is_skipped_and_counted(load_files):
    corpus = load_files({"a.en": "a\n\nc\nd\n", "a.de": "1\n2\n \n4\n"})
    assert (list(corpus.iter_pairs()), corpus.skipped) == ([("a", "1"), ("d", "4")], {EMPTY_SIDE: 2})
    assert load_files({"a.tsv": TSV + "word\t\n"}).skipped == {EMPTY_SIDE: 1}
    assert load_files({"a.jsonl": format_json_lines([{"en": "a", "de": None}, {"en": "b", "de": 1.5}])}).skipped == {
        EMPTY_SIDE: 1
    }


def test_quotes_in_a_tsv_are_text_unless_a_spreadsheet_put_them_there(load_files):
    pairs = [('"Open', "x"), ("b", 'y"'), ('"Whole"', '"A," "B."')]
    assert list(load_files({"a.tsv": "".join(f"{s}\t{t}\n" for s, t in pairs)}).iter_pairs()) == pairs
    assert list(load_files({"b.tsv": '"Run!"\tLauf!\nb\tc\n'}).iter_pairs())[0] == ('"Run!"', "Lauf!")
    assert list(load_files({"c.tsv": '"Say ""hi"""\tx\nb\tc\n'}).iter_pairs())[0] == ('Say "hi"', "x")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.en": "a\nb\nc\n", "a.de": "1\n2\n"}, r"a.en has 3, .*a.de has 2"),
        ({"a.tsv": TSV + "no tab\n"}, r"a.tsv, line 4: expected 2 columns"),
        ({"a.tsv": TSV + "a\ttab\ttoo many\n"}, r"a.tsv, line 4: expected 2 columns"),
        ({"a.tsv": TSV * 500 + "late\n"}, r"line 1501"),
        ({"a.csv": CSV + 'a,"open\nb,c\n'}, r"a.csv, line 4: a quoted field"),
        ({"a.csv": CSV + "one, two,three\n"}, r"a.csv, line 4"),
        ({"a.csv": "a,b;c\nd;e,f\n"}, r"separator"),
        ({"a.tsv": b"a\tb\nK\xe4se\tc\n"}, r"a.tsv, line 2: .*UTF-8"),
        ({"a.tsv": TSV.encode("utf-16")}, r"line 1: .*UTF-8"),
        ({"a.tsv.gz": gzip.compress(TSV.encode())[:-9]}, r"gzip"),
        ({"a.txt": "Hello, world\nGood, thanks\n"}, r"no tab"),
        ({"a.tsv": ""}, r"empty"),
        ({"a.tsv": "source\ttarget\n"}, r"no pairs in .*a.tsv"),
        ({"a.tsv": "group\tother group\nsource\ttarget\n" + TSV}, r"line 2 looks like a header.*--header 2"),
        ({"a.tsv": "en\tde\tfr\na\tb\tc\n"}, r"--source_column"),
        ({"a.jsonl": '{"en": "a", "de": "b"}\n{"en": "c",}\n'}, r"a.jsonl, line 2"),
        ({"a.jsonl": '{"en": "a", "de": "b"}\n{"en": "c"}\n'}, r"line 2: no field 'de'"),
        ({"a.jsonl": '{"en": "a", "de": {"x": 1}}\n'}, r"line 1: expected text"),
        ({"a.jsonl": '{"en": "a", "de": "\\ud83d"}\n'}, r"line 1.*escape"),
        ({"a.jsonl": '{"en": "a", "de": ["b", "c"]}\n'}, r"line 1: .*--list_values"),
        ({"a.json": '[\n{"en": "a", "de": "b"}\n{"en": "c"}]'}, r"line 3: invalid JSON"),
        ({"a.tsv": "1\tHello.\n2\tGood day.\n3\tBye.\n"}, r"row numbers"),
        ({"a.tsv": "a b\tc d\te f\ng h\ti j\tk l\n"}, r"--source_column 1 --target_column 3"),
        ({"a.tsv": "ház\tházak\tN;NOM;PL\nfa\tfát\tN;ACC;SG\n"}, r"--source_column 1,3 --target_column 2"),
        ({"a.tsv": "ház\tN;NOM;PL\tházak\nfa\tN;ACC;SG\tfát\n"}, r"--source_column 1,2 --target_column 3"),
        ({"a.tsv": "ház\tházak\tN;NOM;PL\nház\tházat\tN;ACC;SG\n"}, r"--source_column 1,3 --target_column 2"),
        (
            {"a.tsv": "ID\tSource\tChange\tTarget\n1\tI walk\tTENSE:PAST\tI walked\n2\tI walk\tNUM:PL\tWe walk\n"},
            r"--source_column Source,Change --target_column Target",
        ),
        (
            {"a.csv": "source,style,target\nHi.,make it formal,Good day.\nHi.,make it rude,Oi.\n"},
            r"--source_column source,style --target_column target",
        ),
        ({"a.en": "a\nb\nc\n", "b.tsv": TSV}, r"b.tsv is a table of pairs"),
        ({"a.tsv": "en\tde\n" + TSV, "b.tsv": "en\tfr\n" + TSV}, r"its own --train"),
        ({"a.parquet": "text"}, r"Parquet"),
        ({"a.xlsx": "PK"}, r"spreadsheet"),
    ],
)
def test_a_fault_is_named(load_files, files, message):
    with pytest.raises(PostNormError, match=message):
        load_files(files)


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    path = write_pairs(tmp_path / "pairs.tsv", [("once", "only")])
    Corpus.load(path, "train", ReadOptions())
    with monkeypatch.context() as patch:
        patch.setattr(corpus_module, "read_pairs", None)
        assert len(Corpus.load(path, "train", ReadOptions())) == 1
    write_pairs(path, [("once", "more")])
    assert list(Corpus.load(path, "train", ReadOptions()).iter_pairs()) == [("once", "more")]


def test_a_held_out_split_shares_no_source_with_the_rest():
    pairs = make_capital_pairs(300)
    pairs += [(source.title(), "again") for source, _ in pairs]
    rest, held = Corpus.load(pairs, "train", ReadOptions()).split_holdout(30, "sources")
    assert (len(rest), len(held)) == (540, 60)
    assert not {text.lower() for text in rest.iter_texts("source")} & {
        text.lower() for text in held.iter_texts("source")
    }
    assert sorted([*rest.iter_pairs(), *held.iter_pairs()]) == sorted(pairs)


@pytest.mark.parametrize("header", ["Quelle\tZiel", "sourceText\ttargetText", "Column1\tColumn2"])
def test_names_above_sentences_are_a_header(load_files, header):
    assert len(load_files({"a.tsv": header + "\n" + "It is a dog.\tEs ist ein Hund.\n" * 20})) == 20


def test_without_layout_inference_the_first_two_columns_are_the_pair(load_files):
    content = "question\tanswer\tx\nház\tházak\tN;NOM;PL\n"
    corpus = load_files({"a.tsv": content}, infer_layout=False)
    assert list(corpus.iter_pairs()) == [("question", "answer"), ("ház", "házak")]
    assert len(load_files({"a.tsv": "no\tne\n" + TSV}, infer_layout=False)) == 3


def test_the_holdout_size_counts_rows():
    pairs = [(f"word{index % 40}", f"target{index}") for index in range(1000)]
    assert len(Mixture.load(pairs, None, ReadOptions(), [], None).valid[0]) == 100
    assert len(Mixture.load(pairs, None, ReadOptions(holdout_unit="sources"), [], None).valid[0]) == 500


@pytest.mark.parametrize("first_pair", [("no", "ne"), ("be", "bi"), ("No", "Non"), ("cat", "kat"), ("word", "mot")])
def test_a_word_list_may_start_with_words_that_are_language_codes(load_files, first_pair):
    corpus = load_files({"a.tsv": "\t".join(first_pair) + "\ndog\tpes\nhouse\thiša\n"})
    assert next(corpus.iter_pairs()) == first_pair


@pytest.mark.parametrize(
    "files",
    [
        {"a.tsv": "en\tzh\nHello.\t你好。\n"},
        {"a.csv": "English,Chinese (Simplified)\nHello.,你好。\n"},
        {"a.jsonl": '{"translation": {"eng_Latn": "Hello.", "cmn_Hans": "你好。"}}\n'},
        {"a.tsv": "eng\tcmn\tHello.\t你好。\n" * 2},
        {"a.en": "Hello.\n", "a.zh": "你好。\n"},
    ],
)
def test_the_direction_holds_however_the_languages_are_spelled(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    options = ReadOptions().apply_model_config({"source_lang": "zho", "target_lang": "eng"})
    assert load_pairs([tmp_path / name for name in files], options).pairs[0] == ("你好。", "Hello.")


def test_file_extensions_name_languages_but_not_roles(load_files):
    assert load_files({"train.id": "a\n", "train.en": "b\n"}).languages == ("id", "en")
    assert load_files({"train.src": "a\n", "train.tgt": "b\n"}).languages == (None, None)


@pytest.mark.parametrize("extension", ["tsv", "txt"])
def test_two_files_of_pairs_are_parts_of_one_corpus(load_files, extension):
    corpus = load_files(
        {f"part1.{extension}": "en\tde\n" + TSV, f"part2.{extension}": format_table("{t}\t{s}\n", "de\ten\n")}
    )
    assert list(corpus.iter_pairs()) == PAIRS * 2


def test_a_lone_carriage_return_does_not_end_a_line_among_line_feeds(load_files):
    corpus = load_files({"a.en": "a\rb\nc\nd\n", "a.de": "1\n2\n3\r4\n"})
    assert list(corpus.iter_pairs()) == [("a b", "1"), ("c", "2"), ("d", "3 4")]


@pytest.mark.parametrize("terminator", ["\n", "\r\n", "\r"])
def test_lines_are_whole_across_read_chunks(tmp_path, monkeypatch, terminator):
    lines = [f"é{'x' * length}" for length in range(20)]
    (tmp_path / "a.txt").write_bytes(("\ufeff" + terminator.join(lines) + terminator).encode())
    monkeypatch.setattr("postnorm.text.lines.CHUNK_BYTES", 2)
    assert list(read_lines(tmp_path / "a.txt")) == [line + "\n" for line in lines]


@pytest.mark.parametrize(
    ("row", "expected"),
    [('"a\tb"\tc', ("a b", "c")), ('"a\nb"\tc', ("a b", "c")), ('a\t"""b"" c"', ("a", '"b" c'))],
)
def test_csv_quoting_in_a_tsv_is_found_past_the_first_lines(load_files, row, expected):
    assert list(load_files({"a.tsv": TSV * 10_000 + row + "\n" + TSV}).iter_pairs())[30_000] == expected


def test_extra_cells_after_a_trailing_comma_are_counted(load_files):
    corpus = load_files({"a.csv": CSV.replace("\n", ",\n") + "a,b,a note\n"})
    assert list(corpus.iter_pairs()) == [*PAIRS, ("a", "b")]
    assert "1 row(s) with extra cells, which are ignored" in corpus.notes


def test_missing_values_and_lists_in_json(load_files):
    content = '{"en": "a", "de": NaN}\n{"en": "b", "de": null}\n{"en": "c", "de": ["x", "y"]}\n'
    corpus = load_files({"a.jsonl": content}, list_values="alternatives")
    assert (list(corpus.iter_pairs()), corpus.skipped) == ([("c", "x"), ("c", "y")], {EMPTY_SIDE: 2})
    assert list(load_files({"a.jsonl": content}, list_values="tokens").iter_pairs()) == [("c", "x y")]


def test_a_verse_range_is_merged_on_both_sides(load_files):
    files = {"a.en": "One.\nTwo.\nThree.\nFour.\n", "a.de": "Eins.\nZwei und drei.\n<range>\nVier.\n"}
    assert list(load_files(files).iter_pairs())[1:] == [("Two. Three.", "Zwei und drei."), ("Four.", "Vier.")]
    assert len(load_files(files, filter_pairs=False)) == 4


def test_python_containers():
    records = [{"id": index, "en": source, "de": target} for index, (source, target) in enumerate(PAIRS)]
    frame = pandas.DataFrame([*records, {"id": 3, "en": "a", "de": None}])
    iterable = datasets.Dataset.from_list(records).to_iterable_dataset()
    for data in (frame, pandas.DataFrame(PAIRS), iterable, records, iter(PAIRS), frame.to_dict("list")):
        assert list(Corpus.load(data, "train", ReadOptions()).iter_pairs()) == PAIRS


def test_several_source_columns_are_remembered_for_a_test_file(load_files, tmp_path):
    corpus = load_files({"a.tsv": "ház\tházak\tN;NOM;PL\nfa\tfát\tN;ACC;SG\n"}, source_column="1,3")
    assert (next(corpus.iter_pairs()), corpus.source_fields) == (("ház␉N;NOM;PL", "házak"), ["text", "tags"])
    options = ReadOptions().apply_model_config(vars(corpus))
    assert load_pairs(tmp_path / "a.tsv", options).pairs == list(corpus.iter_pairs())
    assert load_pairs([("ház\tN;NOM;PL", "házak")], options).pairs == [("ház␉N;NOM;PL", "házak")]
    (tmp_path / "b.tsv").write_text("ház\tN;NOM;PL\tházak\n", encoding="utf-8")
    with pytest.raises(PostNormError, match="differ from those that it was trained on"):
        load_pairs(tmp_path / "b.tsv", options)


def test_reading_pairs_imports_no_heavy_library(tmp_path):
    code = "import sys; from postnorm.data.readers import load_pairs; load_pairs(sys.argv[1]); print(*sys.modules)"
    modules = run_program(sys.executable, "-c", code, write_pairs(tmp_path / "a.tsv", PAIRS)).split()
    assert not {"torch", "transformers", "datasets", "pyarrow", "lxml"} & set(modules)
