"""The header rule under `infer_layout: false`. Recipes of format version 1 were run with it, so it must not change."""

import re
from collections.abc import Collection, Sequence

_COLUMN_NAMES = (
    "source src input original word words grapheme graphemes spelling orthography text sentence target tgt trg output "
    "reference translation transliteration romanization pronunciation transcription phones phoneme phonemes ipa id idx "
    "index key attribution author license licence url note notes comment comments score split lang language frequency "
    "count pos"
)
_LANGUAGE_CODES = (
    "aa ab ae af ak am an ar as av ay az ba be bg bi bm bn bo br bs ca ce ch co cr cs cu cv cy da de dv dz ee el en "
    "eo es et eu fa ff fi fj fo fr fy ga gd gl gn gu gv ha he hi ho hr ht hu hy hz ia id ie ig ii ik io is it iu ja "
    "jv ka kg ki kj kk kl km kn ko kr ks ku kv kw ky la lb lg li ln lo lt lu lv mg mh mi mk ml mn mr ms mt my na nb "
    "nd ne ng nl nn no nr nv ny oc oj om or os pa pi pl ps pt qu rm rn ro ru rw sa sc sd se sg si sk sl sm sn so sq "
    "sr ss st su sv sw ta te tg th ti tk tl tn to tr ts tt tw ty ug uk ur uz ve vi vo wa wo xh yi yo za zh zu "
    "ara ben ces cmn dan deu ell eng fas fin fra fre ger heb hin hun ind ita jpn kor nld pol por ron rus spa swa swe "
    "tam tha tur ukr urd vie yue zho"
)
_LANGUAGE_NAMES = (
    "arabic bengali chinese czech danish dutch english finnish french german greek hebrew hindi hungarian indonesian "
    "italian japanese korean mandarin norwegian persian polish portuguese romanian russian spanish swahili swedish "
    "tamil thai turkish ukrainian urdu vietnamese"
)
_LANGUAGES = "|".join(f"{_LANGUAGE_CODES} {_LANGUAGE_NAMES}".split())
KNOWN_NAME = re.compile(rf"{_COLUMN_NAMES.replace(' ', '|')}|({_LANGUAGES})([-_]([a-z]{{2}}|[a-z]{{4}}))?")


def is_basic_header_row(cells: Sequence[str], requested_names: Collection[str]) -> bool:
    """Whether two different cells are listed names, or the cells hold all the names that the user gave."""
    names, requested = ({_strip_suffix(text) for text in texts} for texts in (cells, requested_names))
    known = {name for name in names if name in requested or KNOWN_NAME.fullmatch(name)}
    return len(known) >= 2 or (bool(requested) and requested <= known)


def _strip_suffix(name: str) -> str:
    return re.sub(r"[ _](text|sentence|word)s?$", "", name.strip().casefold())
