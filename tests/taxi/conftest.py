import pytest

from fedveil_tasks.taxi.reading.export import examine_trips
from fedveil_tasks.taxi.reading.format import TripFormat


@pytest.fixture
def read(tmp_path):
    def read(content, name="trips.csv", site_column=None, with_dropoffs=False, **layout):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return examine_trips(path, TripFormat(**layout), "America/Chicago", site_column, with_dropoffs=with_dropoffs)

    return read
