"""Which column of a zones file is the id that trips refer to. The file alone decides, and no trip."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedveil.errors import FedveilError
from fedveil.tables.headers import simplify

FEATURE_ID = "Feature.id"
"""Names the id that stands beside a GeoJSON feature's properties."""
_OWN = ("location_id", "zone_id", "area_id", "area_num_1", "area_numbe", "area_number", "community_area")
HEADERS = [*_OWN, "id", FEATURE_ID, "code", "zone", "area", "objectid", "name"]
"""Best first."""
NAME_THE_COLUMN = "Set `zone_column` in the site's settings, or pass --zone-column."

# Programs number the rows under these, so they lose to any other id.
_ROW_NUMBERS = {"", "unnamed0", "index", "objectid", "objectid1", "fid", "ogcfid", "gid", "cartodbid", "featureid"}
_LIKE_AN_ID = re.compile(r".*(id|code|no|nr|num|number|key|zone)")

Ids = NDArray[np.uint64]


def refuse_rival_ids(path: Path, chosen: str, ids: Ids, columns: Mapping[str, Ids]) -> None:
    """Asks which is meant if another column gives the same ids to other zones, since trips would then move unseen."""
    own = set(map(simplify, _OWN))
    for header, other in columns.items():
        name, stated = simplify(header), other[other != 0]
        is_weaker = name in _ROW_NUMBERS or (simplify(chosen) in own and name not in own)
        if header == chosen or is_weaker or len(np.unique(stated)) <= len(ids) / 2:
            continue
        clashes = np.count_nonzero(np.isin(other, ids[ids != 0]) & (other != ids))
        # A figure, such as a count of stands, may hit an id or two by chance.
        if clashes > (0 if name in own or _LIKE_AN_ID.fullmatch(name) else len(ids) / 2):
            raise FedveilError(
                f"In {path}, both {chosen[:40]!r} and {header[:40]!r} could be the zone's id, and they give the same "
                f"ids to different zones. Which do the trips use? {NAME_THE_COLUMN}"
            )
