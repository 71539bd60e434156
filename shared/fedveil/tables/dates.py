"""Reads dates and times however a table spells them."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from fedveil.tables.format import DateOrder
from fedveil.tables.loading import Loaded

WEEKDAY = "(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*"
# Go, JavaScript and Java put the zone's name after its offset. The offset decides.
_OFFSET = r"(?:UTC|GMT)?(Z|[-+]\d{1,2}(?::?\d{2})?)(?: ?(?:[A-Z]{3,5}|\[.*\]|\(.*\))| [-+]\d{2,4})?(?: M=\S+)?"
_CLOCK = rf"(\d{{1,2}}:\d{{1,2}}(?::\d{{1,2}}(?:[.,]\d+)?)?) ?([AP]M)? ?(?:{_OFFSET}|([A-Z]{{3,5}}))?"
# Seconds, or with three, six or nine more digits.
_UNIX = r"(\d{9,10}|\d{13}|\d{16}|\d{19})([.,]\d+)?"
# A spreadsheet's count of days, from 1954 to 2064.
_SERIAL_DAY = r"[2-5]\d{4}([.,]\d+)?"
_NAMED_MONTHS = ["%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d %y", "%b %d %Y", "%B %d %Y"]
_ORDERS = {"month-first": "%m %d {}", "day-first": "%d %m {}", "year-first": "{} %m %d"}
# Other ways to write a clock, and what each becomes: 6 a. m., 6時05分, 06.05.00, and C's Wed Oct 1 06:05 2014.
_RESPELLINGS = (
    (r"[\s\p{Z}]+", " "),
    (rf"^{WEEKDAY}[.,]* ", ""),
    (r" AT (\d+:)", r" \1"),
    (r"^([A-Z]{3} \d+) (\d+:\S+(?: \S+)?) (\d{4})$", r"\1 \3 \2"),
    (r"([AP])\. ?M\.?", r"\1M"),
    (r" ?(\d+)時(\d+)分(\d+)秒", r" \1:\2:\3"),
    (r" ?(\d+)時(\d+)分", r" \1:\2"),
    (r" (\d{1,2})\.(\d\d)\.(\d\d)", r" \1:\2:\3"),
    (r" (\d{1,2})\.(\d\d)", r" \1:\2"),
)


def define_stamp(loaded: Loaded, order: DateOrder | None, timezone: str = "UTC") -> None:
    """The macro stamp(text): twice the seconds since 1970, plus one if they are UTC.

    An abbreviation such as CST means several zones, so only those of `timezone` are read without an offset.
    """
    offsets = {"UTC": 0, "GMT": 0} | _abbreviations(timezone)
    by_name = " ".join(f"WHEN '{name}' THEN {seconds}" for name, seconds in offsets.items())
    numeric = [_ORDERS[order].format(year) for year in ("%y", "%Y")] if order else []
    # The commonest spellings go first, because the general way is slow.
    quick = _usual_spellings(numeric[1]) if order else "NULL"
    respelt = "upper(text)"
    for pattern, replacement in _RESPELLINGS:
        respelt = f"regexp_replace({respelt}, '{pattern}', '{replacement}', 'g')"
    loaded.database.execute(
        rf"""
        CREATE OR REPLACE MACRO wall(moment) AS epoch_ms(moment) // 1000 * 2;
        CREATE OR REPLACE MACRO utc(moment) AS wall(moment) + 1;

        CREATE OR REPLACE MACRO read_day(words) AS CASE
            WHEN regexp_full_match(words, '\d{{4}} \d+ \d+') THEN try_strptime(words, '%Y %m %d')
            WHEN regexp_full_match(words, '\d{{8}}') THEN try_strptime(words, '%Y%m%d')
            ELSE try_strptime(words, {numeric + _NAMED_MONTHS})
        END::DATE;

        CREATE OR REPLACE MACRO read_clock(clock, half) AS CASE
            WHEN half = '' THEN try_cast(replace(clock, ',', '.') AS TIME)
            ELSE try_strptime(regexp_extract(clock, '[\d:]+') || half, ['%I:%M:%S%p', '%I:%M%p'])::TIME
        END;

        CREATE OR REPLACE MACRO with_offset(moment, utc_offset, zone_name) AS CASE
            WHEN zone_name != '' THEN utc(moment) - 2 * CASE zone_name {by_name} END
            WHEN utc_offset = '' THEN wall(moment)
            ELSE utc(try_cast(
                moment::VARCHAR || regexp_replace(utc_offset, '^([-+])(\d(:?\d\d)?)$', '\10\2') AS TIMESTAMPTZ
            ))
        END;

        -- A spreadsheet leaves out a time of 00:00.
        CREATE OR REPLACE MACRO moment_of(parts) AS
            read_day(trim(regexp_replace(parts.day, '[-/., 年月日]+', ' ', 'g')))
            + read_clock(coalesce(nullif(parts.clock, ''), '0:00'), parts.half);

        -- A macro works its argument out at each use, but a lambda only once.
        CREATE OR REPLACE MACRO from_parts(split) AS list_transform(
            [split], lambda parts: with_offset(moment_of(parts), parts.utc_offset, parts.zone_name)
        )[1];

        CREATE OR REPLACE MACRO stamp(text) AS CASE
            WHEN regexp_full_match(text, '\d{{4}}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)?')
                THEN wall(try_cast(text AS TIMESTAMP))
            WHEN regexp_full_match(text, '\d{{4}}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?(Z| UTC|[-+]\d\d(:?\d\d)?)')
                THEN utc(try_cast(text AS TIMESTAMPTZ))
            WHEN regexp_full_match(text, '{_UNIX}') THEN regexp_extract(text, '^\d{{9,10}}')::BIGINT * 2 + 1
            ELSE coalesce(
                {quick},
                CASE
                    WHEN regexp_full_match(text, '\d{{12}}|\d{{14}}')
                        THEN wall(try_strptime(rpad(text, 14, '0'), '%Y%m%d%H%M%S'))
                    WHEN regexp_full_match(text, '{_SERIAL_DAY}')
                        THEN round((replace(text, ',', '.')::DOUBLE - 25569) * 86400)::BIGINT * 2
                    ELSE from_parts(regexp_extract(
                        {respelt},
                        '^(.*?)(?:[ T]{_CLOCK})?$',
                        ['day', 'clock', 'half', 'utc_offset', 'zone_name']
                    ))
                END
            )
        END;
        """
    )


def _abbreviations(timezone: str) -> dict[str, int]:
    """The zone's names, such as EST and EDT, with their offsets in seconds. None may have had two offsets."""
    moments = [datetime(year, month, 15, tzinfo=ZoneInfo(timezone)) for year in range(2000, 2040) for month in (1, 7)]
    pairs = {(moment.tzname() or "", int((moment.utcoffset() or timedelta()).total_seconds())) for moment in moments}
    names = [name for name, _ in pairs]
    return {name.upper(): seconds for name, seconds in sorted(pairs) if name.isalpha() and names.count(name) == 1}


def _usual_spellings(date: str) -> str:
    def read(*clocks: str) -> str:
        formats = [f"{date.replace(' ', mark)} {clock}" for mark in "/." for clock in clocks]
        return f"wall(try_strptime(text, {formats}))"

    # A format that does not fit takes longer than one that does.
    by_clock = f"CASE WHEN ends_with(text, 'M') THEN {read('%I:%M:%S %p')} ELSE {read('%H:%M:%S', '%H:%M')} END"
    return rf"CASE WHEN regexp_matches(text, '^\d+[/.]\d+[/.]\d{{4}} ') THEN {by_clock} END"


def first_time(loaded: Loaded, condition: str) -> str | None:
    if "start_text" not in loaded.columns:
        return None
    query = f"SELECT start_text FROM {loaded.name} WHERE start_text NOTNULL AND {condition} LIMIT 1"
    return next((text for (text,) in loaded.database.execute(query).fetchall()), None)
