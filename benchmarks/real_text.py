"""How much of real text survives translation by an English-to-German Multi30k model.

    python benchmarks/real_text.py MODEL DATA_DIRECTORY [--postgresql_model MODEL] [--italian_model MODEL]

DATA_DIRECTORY holds multi30k/, and postgresql-en-de/ and sigmorphon2021/ for the optional models. Each insertion
replaces a phrase in a source and the translation of that phrase in its reference, so BLEU also measures placement.
`--split val` has insertions of its own: develop on it, and only report the test split.
"""

import argparse
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sacrebleu

from postnorm.inference.translator import Translator

Pair = tuple[str, str]

NOUNS = {
    "man": "Mann", "woman": "Frau", "boy": "Junge", "girl": "Mädchen", "child": "Kind", "dog": "Hund", "ball": "Ball",
    "building": "Gebäude", "table": "Tisch", "bench": "Bank", "guitar": "Gitarre", "beach": "Strand", "hat": "Hut",
    "street": "Straße", "water": "Wasser", "bicycle": "Fahrrad", "camera": "Kamera", "field": "Feld", "book": "Buch",
}  # fmt: skip
GLOSSARY_CHOICES = {
    "shirt": "Hemd Oberteil T-Shirt Shirt", "people": "Leute Menschen Personen", "field": "Feld Wiese Spielfeld",
    "hat": "Hut Mütze Kappe", "sidewalk": "Gehweg Bürgersteig Gehsteig", "crowd": "Menge Menschenmenge Publikum",
    "bike": "Fahrrad Rad Motorrad", "picture": "Bild Foto", "guy": "Mann Typ Kerl", "lady": "Frau Dame",
    "grass": "Gras Wiese Rasen", "ocean": "Meer Ozean", "wall": "Wand Mauer", "store": "Laden Geschäft",
    "outside": "draußen Freien", "running": "rennt läuft", "walking": "geht läuft spaziert",
}  # fmt: skip
INSERTIONS = {
    "val": {
        "names": "Nkechi Oluwaseun Siobhan Tadeusz Xiomara Bartholomew Ingeborg Yusuf Priyanka Dmitri Keanu Aoife",
        "placeholders": "{name} %s %d {0} ${user} {{count}} %(item)s %1$s $HOME",
        "addresses": "https://example.org/a?b=1 bob@example.org /usr/local/bin www.test.de/x_y C:\\Temp\\a.txt",
        "emoji": "🙂 🎉 👍🏽 🇩🇪",
        "tags": "b i strong",
    },
    "test2016": {
        "names": "Chidinma Wojciech Saoirse Thandiwe Guadalupe Hyun-woo Anselm Farrukh Ximena Björn Tamika Rajesh "
        "Eleni Kwabena Marisol Vytautas Noor Henrietta Takumi Zsófia",
        "placeholders": "{userName} %2$s %lu {} ${ORDER_ID} {{user.first}} %(n)d %.1f #{total} %{who} {amount:,.2f} %@",
        "addresses": "https://docs.acme.io/v2/start.html#top http://10.0.0.7:8080/x maria.k+news@uni-bonn.de "
        "~/projects/app/main.py D:\\Fotos\\2019\\img_07.jpg ftp://files.example.net/pub/",
        "emoji": "😎 ❤️ 👨‍👩‍👧 🇧🇷 🚲 ✅",
        "tags": 'em u mark g_id="1" a_href="/help?x=1" span_class="term"',
    },
}
ARGUMENT = re.compile(r"%(?:\d+\$)?[-+#0]*[\d*]*(?:\.[\d*]+)?(?:hh?|ll?|z)?[A-Za-z%]")


class Benchmark:
    def __init__(self, translator: Translator, pairs: list[Pair], split: str, options: dict[str, Any]) -> None:
        self.translator, self.pairs, self.options = translator, pairs, options
        self.insertions = {kind: values.split() for kind, values in INSERTIONS[split].items()}
        self.random = random.Random(split)

    def translate_sources(self, rows: Sequence[Sequence[str]], **options: Any) -> list[str]:
        return self.translator.translate([row[0] for row in rows], **self.options, **options)

    def replace_nouns(self, build_text: Callable[[str], str], pattern: Pair, nouns: dict[str, str]) -> Iterator[tuple]:
        """Rows of a source, a reference and the reference's replaced phrase, where each side has the phrase once."""
        for source, reference in self.pairs:
            for words in self.random.sample(sorted(nouns.items()), len(nouns)):
                sides = zip(pattern, words, (source, reference), strict=True)
                matches = [list(re.finditer(rf"\b{form}{word}(?![\w'-])", text, re.I)) for form, word, text in sides]
                if len(matches[0]) == len(matches[1]) == 1:
                    template, found = build_text("\0"), [side[0] for side in matches]
                    texts = [m.string[: m.start()] + template.replace("\0", m[0]) + m.string[m.end() :] for m in found]
                    yield *texts, template.replace("\0", found[1][0])
                    break

    def measure_copies(self, kind: str, row_count: int) -> str:
        choose, pattern, nouns = self.random.choice, ("(?:an?|the) ", r"(?:ein|d[eai])\w* "), NOUNS

        def build_text(phrase: str) -> str:
            if kind == "numbers":
                number = self.random.randrange(13, 10 ** self.random.randint(2, 7))
                return f"{number}.{self.random.randint(10, 99)}" if self.random.random() < 0.2 else str(number)
            return f"{phrase} " * (kind == "emoji") + choose(self.insertions[kind])

        if kind == "numbers":
            pattern, nouns = ("", ""), {"two": "zwei", "three": "drei", "four": "vier", "several": "mehrere"}
        elif kind == "names":
            nouns = {noun: NOUNS[noun] for noun in ("man", "woman", "boy", "girl", "child", "dog")}
        rows = list(self.replace_nouns(build_text, pattern, nouns))[:row_count]
        outputs, kept_count = self.translate_sources(rows), 0
        for (_, _, inserted), output in zip(rows, outputs, strict=True):
            expected = re.escape(inserted.split()[-1]).replace(r"\.", "[.,]" if kind == "numbers" else r"\.")
            boundary = r"\d" if kind == "numbers" else r"\w"  # a number may take a suffix, as in "90er"
            kept_count += len(re.findall(rf"(?<!{boundary}){expected}(?!{boundary})", output)) == 1
        return f"{kept_count / len(rows):.1%} of {len(rows)}; BLEU {compute_bleu(outputs, rows):.1f}"

    def measure_tags(self, row_count: int) -> str:
        def build_text(word: str) -> str:
            tag = self.random.choice(self.insertions["tags"]).replace("_", " ")
            return f"<{tag}>{word}</{tag.split()[0]}>"

        rows = list(self.replace_nouns(build_text, ("", ""), NOUNS))[:row_count]
        whole_count = exact_count = comparable_count = 0
        for (_, _, inserted), output in zip(rows, self.translate_sources(rows), strict=True):
            opening, closing = inserted[: inserted.index(">") + 1], inserted[inserted.rindex("<") :]
            is_paired = re.search(rf"{re.escape(opening)}[^<]*\w[^<]*{closing}", output) is not None
            whole_count += is_paired and output.count("<") == 2
            exact_count += inserted.lower() in output.lower()
            word = inserted[len(opening) : -len(closing)]
            comparable_count += re.search(rf"\b{word}\b", output, re.I) is not None
        return (
            f"{whole_count / len(rows):.1%} of {len(rows)}; around exactly the reference's word in {exact_count} "
            f"of the {comparable_count} outputs that have that word"
        )

    def measure_glossary(self) -> str:
        rows, plain, constrained, present_counts = [], [], [], [0, 0]
        for source_term, target_terms in GLOSSARY_CHOICES.items():
            for target_term in target_terms.split():
                patterns = [re.compile(rf"(?<![\w-]){term}(?![\w-])", re.I) for term in (source_term, target_term)]
                found = [
                    pair
                    for pair in self.pairs
                    if all(len(p.findall(t)) == 1 for p, t in zip(patterns, pair, strict=True))
                ]
                outputs = (
                    self.translate_sources(found),
                    self.translate_sources(found, glossary={source_term: target_term}),
                )
                rows, plain, constrained = rows + found, plain + outputs[0], constrained + outputs[1]
                for index in (0, 1):
                    present_counts[index] += sum(bool(patterns[1].search(output)) for output in outputs[index])
        shares = [f"{count / len(rows):.1%}" for count in present_counts]
        return (
            f"{shares[1]} of {len(rows)}, BLEU {compute_bleu(constrained, rows):.1f}; "
            f"without it {shares[0]}, BLEU {compute_bleu(plain, rows):.1f}"
        )

    def measure_case(self) -> Iterator[tuple[str, str]]:
        outputs = self.translate_sources(self.pairs)
        yield "Ordinary text", f"BLEU {compute_bleu(outputs, self.pairs, lowercase=False):.1f}"
        yield "Ordinary text, scored without case", f"BLEU {compute_bleu(outputs, self.pairs):.1f}"
        for name, convert_case in (("Capitals", str.upper), ("Title case", str.title)):
            outputs = self.translate_sources([(convert_case(source),) for source, _ in self.pairs])
            yield f"{name}, scored without case", f"BLEU {compute_bleu(outputs, self.pairs):.1f}"

    def measure_overhead(self) -> str:
        """CPU time with and without text processing, the lowest of three interleaved runs each."""
        sources, seconds = [source for source, _ in self.pairs], ([], [])
        for _ in range(3):
            for times, options in zip(seconds, ({}, {"protect_spans": False, "normalize_case": False}), strict=True):
                start = time.process_time()
                self.translator.translate(sources, **options)
                times.append(time.process_time() - start)
        return f"{min(seconds[0]):.2f} s of CPU; {min(seconds[1]):.2f} s with protection and case handling off"


def compute_bleu(outputs: list[str], rows: Sequence[Sequence[str]], lowercase: bool = True) -> float:
    """Case folding makes "SS" equal to "ß", which has no capital."""
    convert_case = str.casefold if lowercase else str
    references = [convert_case(row[1]) for row in rows]
    return sacrebleu.corpus_bleu(list(map(convert_case, outputs)), [references], force=True).score


def read_table(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]


def measure_postgresql(model: str, path: Path) -> Iterator[tuple[str, str]]:
    translator, rows = Translator.from_pretrained(model), read_table(path)
    for name, protect_spans in (("protected", None), ("unprotected", False)):
        outputs = translator.translate([source for source, _ in rows], protect_spans=protect_spans)
        arguments = [
            [ARGUMENT.findall(text) for text in (row[0], output)] for row, output in zip(rows, outputs, strict=True)
        ]
        matches = [expected == actual for expected, actual in arguments if expected or actual]
        bleu = compute_bleu(outputs, rows, lowercase=False)
        yield (
            f"PostgreSQL messages with matching arguments, {name}",
            f"{sum(matches)} of {len(matches)}; BLEU {bleu:.1f}",
        )


def measure_italian(model: str, path: Path) -> Iterator[tuple[str, str]]:
    translator, rows = Translator.from_pretrained(model), read_table(path)
    for name, convert_case in (("lower-case", str), ("capitalised", str.capitalize)):
        outputs = translator.translate([convert_case(word) for word, _ in rows])
        correct_count = sum(output == phones for output, (_, phones) in zip(outputs, rows, strict=True))
        yield f"Italian words, {name}", f"{correct_count} of {len(rows)} right"


def generate_rows(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    directory = args.data_directory / "multi30k" / ("tok" if args.tokenized else "raw")
    sides = [
        (directory / f"{args.split}.{language}").read_text(encoding="utf-8").splitlines() for language in ("en", "de")
    ]
    options = {"protect_spans": False, "normalize_case": False} if args.unprotected else {}
    benchmark = Benchmark(Translator.from_pretrained(args.model), list(zip(*sides, strict=True)), args.split, options)
    for kind in ("placeholders", "addresses", "emoji", "numbers", "names"):
        yield f"{kind.capitalize()} kept exactly once", benchmark.measure_copies(kind, args.row_count)
    yield "Tag pairs whole and around some text", benchmark.measure_tags(args.row_count)
    yield "Glossary terms from the reference present", benchmark.measure_glossary()
    yield from benchmark.measure_case()
    if args.overhead:
        yield "Time for ordinary text", benchmark.measure_overhead()
    split = "dev" if args.split == "val" else "test"
    if args.postgresql_model:
        yield from measure_postgresql(args.postgresql_model, args.data_directory / "postgresql-en-de" / f"{split}.tsv")
    if args.italian_model:
        yield from measure_italian(args.italian_model, args.data_directory / "sigmorphon2021" / f"ita_{split}.tsv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--split", choices=list(INSERTIONS), default="test2016")
    parser.add_argument("--row_count", type=int, default=300, help="the most sentences for each kind of insertion")
    parser.add_argument("--tokenized", action="store_true", help="for a model of multi30k/tok")
    parser.add_argument("--unprotected", action="store_true", help="turn protected spans and case handling off")
    parser.add_argument("--overhead", action="store_true", help="also time the text processing")
    parser.add_argument("--postgresql_model")
    parser.add_argument("--italian_model")
    args = parser.parse_args()
    print("| | result |\n| --- | --- |")
    for name, result in generate_rows(args):
        print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
