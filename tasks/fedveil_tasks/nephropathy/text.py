"""Notes as a bag of hashed words. No vocabulary is learnt, so none can carry a patient's words away."""

import html
import re
import unicodedata
import zlib
from collections.abc import Iterable
from functools import lru_cache

MAX_NOTE_CHARACTERS = 100_000
NEGATED, OF_FAMILY = "no:", "family:"

# English cues, after NegEx (Chapman et al. 2001). A cue reaches this many words, or to the end of its clause.
_REACH = 8
# A run without a space is cut into pieces. Over a long one, normalising takes quadratic time, and an HTML entity fails.
_LONG_RUN, _PIECE = re.compile(r"(?<!\S)\S{257,}"), re.compile(r"\S{1,256}")
_MARKUP = re.compile(r"<[a-z/][^<>]{0,200}>|\[\*\*[^\]]{0,200}\]")
_PHRASES = {
    "": r"no (?:change|increase|improvement)|not (?:only|ruled out)|(?:cannot|can't|not) (?:be )?(?:rule|exclude)d?"
    r"(?: out)?|gram negative",
    "no": r"negative for|free of|absence of|\w+n't",
    "absent": r"ruled out|not (?:seen|present|found|detected)",
    "family": r"family history|family hx|fhx",
}
_PHRASE = re.compile("|".join(rf"\b({pattern})\b" for pattern in _PHRASES.values()))
_TOKEN = re.compile(r"[^\W\d_]\w*|[;:!?|]|\.(?!\d)")
_BEFORE = {
    **dict.fromkeys(("no", "not", "denies", "denied", "deny", "without", "never", "neither", "nor"), NEGATED),
    **dict.fromkeys(("family", "mother", "father", "sister", "brother"), OF_FAMILY),
}
_AFTER = {"absent", "negative", "none", "excluded", "resolved"}
_ENDS = {*".;!?|", "but", "however", "although", "except", "reports", "endorses"}
_FILLERS = frozenset(
    "a an and are as at be been by for from had has have he her his i in is it of on or s she that the there this to "  # noqa: SIM905
    "was were with you :".split()
)


def words_of(note: str, dropped: tuple[str, ...] = ()) -> set[str]:
    """Each marked if it is negated or about a relative. Those that start with one of `dropped` are left out."""
    text = _LONG_RUN.sub(lambda run: " ".join(_PIECE.findall(run[0])), note[:MAX_NOTE_CHARACTERS])
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    text = " ".join(html.unescape(_MARKUP.sub(" ", text)).split())
    text = _PHRASE.sub(lambda found: list(_PHRASES)[(found.lastindex or 1) - 1], text)
    words: list[str] = []
    mark, left, clause = "", 0, 0
    for token in _TOKEN.findall(text):
        if token in _FILLERS:
            continue
        if token in _ENDS:
            left, clause = 0, len(words)
        elif token in _BEFORE:
            mark, left, clause = _BEFORE[token], _REACH, len(words)
        elif token in _AFTER:
            start = max(clause, len(words) - 3)
            words[start:] = [word if ":" in word else NEGATED + word for word in words[start:]]
            clause = len(words)
        else:
            if not token.startswith(dropped):
                words.append(mark + token if left > 0 else token)
            left -= 1
    return set(words)


def buckets_of(words: Iterable[str], buckets: int) -> list[int]:
    return [_checksum(word) % buckets for word in words]


@lru_cache(maxsize=2**16)
def _checksum(word: str) -> int:
    return zlib.crc32(word.encode(errors="replace"))
