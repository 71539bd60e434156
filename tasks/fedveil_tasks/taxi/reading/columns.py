"""The roles that a column can have, and the headers that exports give them, best first."""

from itertools import product

_PICKUP = ("pickup", "tpep_pickup", "lpep_pickup", "trip_pickup", "pu", "trip_start", "start", "origin", "from")
_DROPOFF = (
    "dropoff",
    "tpep_dropoff",
    "lpep_dropoff",
    "trip_dropoff",
    "do",
    "trip_end",
    "end",
    "destination",
    "dest",
    "to",
)
_PARTS = {
    "time": ("datetime", "time", "timestamp", "at", "ts", "datetime_utc", "time_utc", "time_local", "hour"),
    "date": ("date", "day"),
    "lat": ("lat", "latitude", "centroid_latitude", "location_latitude"),
    "lon": ("lon", "longitude", "lng", "long", "centroid_longitude", "location_longitude"),
    "point": ("point", "centroid_location", "coordinates", "location"),
    "zone": ("zone_id", "location_id", "zone", "community_area", "area", "area_id"),
}
_JAPANESE = {"time": ("日時", "時刻"), "date": ("日",), "lat": ("緯度",), "lon": ("経度",)}


def _headers_of(end: str, prefixes: tuple[str, ...], japanese: str) -> dict[str, list[str]]:
    return {
        f"{end}_{part}": [
            *(f"{prefix}_{suffix}" for prefix, suffix in product(prefixes, suffixes)),
            *(japanese + suffix for suffix in _JAPANESE.get(part, ())),
        ]
        for part, suffixes in _PARTS.items()
    }


USUAL_HEADERS: dict[str, list[str]] = {
    **_headers_of("pickup", _PICKUP, "乗車"),
    **_headers_of("dropoff", _DROPOFF, "降車"),
    "trip_seconds": ["trip_seconds", "trip_time_in_secs", "duration_seconds", "trip_duration_seconds"],
    "trip_id": ["trip_id", "trip_uuid", "ride_id", "journey_id", "unique_key", "booking_id", "order_id"],
    "polyline": ["polyline", "linestring", "trajectory"],
    # Of a fix or an event, or of a pickup where the file has no other end.
    "time": [
        "datetime",
        "timestamp",
        "time",
        "unix_time",
        "epoch",
        "event_time",
        "gps_time",
        "ts",
        "timestamp_utc",
        "time_utc",
        "uhrzeit",
        "hora",
        "日時",
        "時刻",
    ],
    "date": ["date", "trip_date", "datum", "fecha", "日付"],
    "am_pm": ["am_pm", "meridiem"],
    "lat": ["lat", "latitude", "緯度"],
    "lon": ["lon", "longitude", "lng", "long", "経度"],
    "zone": ["zone_id", "location_id", "zone"],
    "vehicle": [
        *("vehicle", "vehicle_id", "taxi_id", "cab", "cab_id", "taxi", "car_id", "car", "medallion"),
        *("vehicle_number", "vehicle_no", "plate", "unit", "unit_id", "device_id", "車両", "車両ID", "車両番号"),
    ],
    "occupied": [
        "occupied",
        "occupancy",
        "is_occupied",
        "occupancy_flag",
        "occupancy_status",
        "hired",
        "is_hired",
        "実車",
    ],
    "event": ["event_type", "event", "event_kind", "action", "乗降"],
}
USUAL_HEADERS["pickup_time"].append("started_at")
USUAL_HEADERS["dropoff_time"].append("ended_at")

# Too common in tables of trips to mean an event's kind, unless the table has nothing but vehicles and times.
VAGUE_EVENT_HEADERS = ["type", "kind", "status", "state"]

# Cabspotting: one file for each cab.
IMPLIED_HEADERS = {r"-?\d+\.\d+ -?\d+\.\d+ [01] \d{9,10}": "lat lon occupied time"}

# How files say what an event is, and whether a vehicle has a passenger.
MEANINGS = {
    "pickup": ("pickup", "pu", "start", "tripstart", "board", "boarding", "meteron", "乗車"),
    "dropoff": ("dropoff", "do", "end", "tripend", "alight", "alighting", "meteroff", "降車"),
    "occupied": ("true", "t", "yes", "y", "occupied", "hired", "busy", "実車"),
    "vacant": ("false", "f", "no", "n", "vacant", "free", "empty", "空車"),
}
