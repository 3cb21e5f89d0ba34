"""The network's hyperparameters, and the device option. Importing this module does not load torch."""

from typing import Literal

import msgspec

Method = Literal["full", "paper"]
Device = Literal["auto", "cpu", "cuda"]
Ablation = Literal["kde", "transformer", "history"]


class NetworkConfig(msgspec.Struct, frozen=True):
    """Stored in the manifest. To rename a field, keep its stored name with `msgspec.field(name=...)`."""

    method: Method
    category_count: int = msgspec.field(name="categories")
    # The paper's equation 6 has no distance term, so that method ranks only the POIs within this radius.
    feasible_radius_m: float = msgspec.field(name="feasible_m")
    width: int = 32  # of the transformer
    head_count: int = msgspec.field(default=2, name="heads")
    layer_count: int = msgspec.field(default=1, name="layers")
    category_width: int = 16  # of the category embedding
    scorer_width: int = 48
    # The attention over spots.
    spot_width: int = 16
    spot_value_width: int = 8
    spot_head_count: int = 3
    ablation: Ablation | None = msgspec.field(default=None, name="without")  # the signal that is disabled
    # The weight in [0, 1] of the closed-form baseline in the score; see `Network.blend_with_baseline`.
    baseline_weight: float = msgspec.field(default=0.0, name="hedge")
    # A factor in (0, 1] on the scores, which is below 1 if training found the POIs' positions to be inaccurate.
    catalogue_trust: float = 1.0
    # The `log_extent` of the largest venues with enough training stays; see `Network.limit_no_poi_in_venues`.
    trained_log_extent: float | None = None
