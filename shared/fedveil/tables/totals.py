"""Finds the totals and means that a spreadsheet has among its rows."""

from fedveil.tables.loading import Table

_TOTAL_WORDS = (
    "(grand |sub|sub-)?totals?|sum|summe|gesamt|gesamtergebnis|totale|totaal|somme|suma|average|mean|median|mittelwert"
    "|moyenne|overall|合計|総計|小計|平均|合计|总计|итого"
)
# As in "Total", "Total (n = 3):", "Total patients" and "Ward 4 Total".
_TOTAL = rf"(?i)[^\pL\d]*(.{{1,60}} )?({_TOTAL_WORDS})([^\pL\d]*|[ :(].{{0,60}})"
_ONLY_TOTAL = rf"(?i)[^\pL\d]*({_TOTAL_WORDS})([^\pL\d]*| ?\(.{{0,60}})|.{{1,60}} total"


def is_total(table: Table, *, first_is_text: bool) -> str:
    """SQL for whether a row is a total or a mean of others. Its own label decides, and never the others' values."""
    tests = [f"regexp_full_match({table.text('id')}, '{_TOTAL}')"] if table.has("id") else []
    if not (first_is_text or (tests and table.value("id") == "#1")):
        tests.append(f"regexp_full_match(try(tidy(#1)), '{_ONLY_TOTAL}')")
    return f"coalesce({' OR '.join(tests) or 'false'}, false)"
