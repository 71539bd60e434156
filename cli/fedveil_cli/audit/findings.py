"""What the attacks found, and the verdict on it."""

import math
from dataclasses import dataclass

from fedveil_cli.audit import target
from fedveil_cli.audit.canaries import Bound
from fedveil_cli.audit.inversion import Images, Reconstruction
from fedveil_cli.audit.membership import FALSE_POSITIVES, Inference
from fedveil_cli.audit.side_channels import SideChannel

# The most true positives that any attack can have under the claim.
TRUE_POSITIVES_ALLOWED = math.exp(target.EPSILON) * FALSE_POSITIVES + target.DELTA
_TRUE_POSITIVES_OF_A_REAL_ATTACK = 5 * FALSE_POSITIVES
_RECOGNISABLE = 0.5

UPDATES = {
    "plain": "Plain update",
    "noised": "Noised update",
    "masked": "Masked update, no noise",
    "sum_without_noise": "Sum of 4 sites, no noise",
}


@dataclass(frozen=True)
class Findings:
    membership: dict[str, Inference]
    originals: Images
    inversion: dict[str, Reconstruction]
    canaries: dict[str, dict[str, Bound]]
    side_channels: dict[str, SideChannel]

    def failures(self) -> list[str]:
        """An attack that cannot beat an unprotected model proves nothing, so that is a failure too."""
        inferred = {name: attack.true_positives_at_1_percent for name, attack in self.membership.items()}
        rebuilt = {name: attack.correlation > _RECOGNISABLE for name, attack in self.inversion.items()}
        found = {
            "Membership inference does better than epsilon allows.": inferred["protected"] > TRUE_POSITIVES_ALLOWED,
            "Membership inference fails even without protection.": inferred["unprotected"]
            < _TRUE_POSITIVES_OF_A_REAL_ATTACK,
            "Images were rebuilt from a noised update.": rebuilt["noised"],
            "Images were rebuilt from a masked update.": rebuilt["masked"],
            "Gradient inversion fails even on a plain update.": not rebuilt["plain"],
        }
        for unit, bounds in self.canaries.items():
            found[f"Epsilon per {unit} is larger than claimed."] = bounds["protected"].epsilon > target.EPSILON
            found[f"The {unit} canaries stay hidden even without protection."] = (
                bounds["unprotected"].epsilon <= target.EPSILON
            )
        for name, channel in self.side_channels.items():
            found[f"The {name} attack learns more than epsilon allows."] = channel.protected > channel.claim
            found[f"The {name} attack misses the fault that was planted."] = channel.planted <= channel.claim
        return [failure for failure, is_so in found.items() if is_so]
