"""The distribution of a stay's position around its POI.

The error is the sum of an offset of the POI, an offset of the user at that POI, and the scatter of each stay. The
scatter is a mixture of Gaussians, so it can fit any tail. The error may be larger north-south than east-west, or the
reverse. Distances are therefore measured in a stretched frame, in which the error is isotropic.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from poiformer.geo.coordinates import apply_stretch
from poiformer.utils.arrays import Floats, Ints
from poiformer.utils.jit import formula

SIGMAS_M = 2.0 * np.sqrt(2) ** np.arange(15)  # of the mixture components: 2 m to 256 m
DENSITY_TABLE_SIZE = 4096
FAR_OFFSET_FACTOR = 3.0  # the standard deviation of a far offset, as a multiple of `NoiseModel.bias_m`
_DENSITY_FLOOR_PER_M2 = 1e-12
_DEFAULT_FAR_SHARE = 0.15
_DEFAULT_SEARCH_RATIO = 2.5
_EDGE_INSET_SIGMAS = 0.8  # see `compute_edge_density`


@dataclass(frozen=True)
class NoiseModel:
    """The parameters of the position error. The manifest stores them under these field names."""

    weights: tuple[float, ...]  # the scatter's mixture weight for each of SIGMAS_M
    bias_m: float  # the standard deviation of the offset that one user's stays at a POI share
    stretch: float = 1.0  # the stretched frame multiplies eastings and divides northings by this
    # The default of each field below disables it.
    far_share: float = 0.0  # the share of offsets that are FAR_OFFSET_FACTOR times as large
    place_share: float = 0.0  # the share of the offset's variance that is common to all users of a POI
    blurs_edges: bool = False  # whether the density outside a venue depends on the venue's size
    search_ratio: float | None = None  # caps the 99% radius in `compute_search_radius_m`, as a multiple of the 90% one

    @classmethod
    def from_sigma(cls, sigma_m: float, octaves: float = 0.7, bias_m: float | None = None) -> Self:
        """Return a model whose weights are Gaussian in log2(sigma), with centre `sigma_m` and width `octaves`."""
        weights = np.exp(-0.5 * (np.log2(SIGMAS_M / sigma_m) / octaves) ** 2)
        return cls(
            weights=tuple((weights / weights.sum()).tolist()),
            bias_m=bias_m or 0.2 * sigma_m,
            stretch=1.0,
            far_share=_DEFAULT_FAR_SHARE,
            place_share=0.5,
            blurs_edges=True,
            search_ratio=_DEFAULT_SEARCH_RATIO,
        )

    def refit(self, residuals_m: Floats) -> Self:
        """Return a copy with `weights` and `stretch` updated by EM, given `residuals_m` (n, 2) from cluster centres."""
        squared_m2 = (residuals_m * self.get_axis_scales()) ** 2
        distance_m = np.sqrt(squared_m2.sum(axis=1))
        # Tyler's shape estimator, which uses only directions. The 100 is a pseudo-count of isotropic residuals.
        east_sum, north_sum = (squared_m2 / (distance_m[:, None] ** 2 + 1e-6)).sum(axis=0) + 100
        stretch = float(np.clip(self.stretch * (north_sum / east_sum) ** 0.25, 0.5, 2))

        counts, edges = np.histogram(np.log(np.clip(distance_m, 0.5, 1000)), bins=128, range=(-0.7, 7))
        densities = _compute_gaussian_densities(np.exp((edges[1:] + edges[:-1]) / 2), SIGMAS_M**2)
        prior = np.array(self.weights)  # a pseudo-count of one stay, which regularizes small samples
        weights = prior + 1e-4
        for _ in range(20):
            joint = densities * weights
            weights = counts @ (joint / (joint.sum(axis=1, keepdims=True) + 1e-300)) + prior
            weights /= weights.sum()
        return replace(self, weights=tuple(weights.tolist()), stretch=stretch)

    def remove_offset(self) -> Self:
        """Return a copy that models only the scatter."""
        return replace(self, bias_m=0.0)

    def widen(self) -> Self:
        """Return a copy with some weight moved to half and twice each sigma, as serving rarely matches training."""
        weights = np.convolve(self.weights, [0.05, 0, 0.9, 0, 0.05], mode="same")
        return replace(self, weights=tuple((weights / weights.sum()).tolist()))

    def get_axis_scales(self) -> Floats:
        """Return the factors that convert an (east, north) offset to the stretched frame."""
        return np.array(apply_stretch(1.0, 1.0, self.stretch))

    def build_density_table(self, range_m: float, disc_radius_m: float = 0.0) -> Floats:
        """Return the density per m² at DENSITY_TABLE_SIZE equal steps of distance from a disc, up to `range_m`."""
        distance_m = (np.arange(DENSITY_TABLE_SIZE) + 0.5) * range_m / DENSITY_TABLE_SIZE
        variances, weights = self._build_components()
        area_m2 = np.pi * disc_radius_m**2
        perimeter_m = 2 * np.pi * disc_radius_m
        by_component = compute_edge_density(distance_m[:, None], variances, area_m2, perimeter_m)
        density: Floats = by_component @ weights + _DENSITY_FLOOR_PER_M2
        return density.astype(np.float32)

    def compute_radius_m(self, quantile: float) -> float:
        """Return the radius that contains the share `quantile` of the stays."""
        radii_m = np.geomspace(1, 2000, 800)
        variances, weights = self._build_components()
        return float(np.interp(quantile, 1 - np.exp(-0.5 * radii_m[:, None] ** 2 / variances) @ weights, radii_m))

    def compute_search_radius_m(self) -> float:
        """Return a radius that contains nearly every stay, even at twice this noise."""
        tail_radius_m = min(self.compute_radius_m(0.99), (self.search_ratio or np.inf) * self.compute_radius_m(0.9))
        return float(np.clip(2 * tail_radius_m, 60, 900))

    def sample_offsets(self, pois: Ints, rng: np.random.Generator) -> Floats:
        """Return (len(pois), 2) random offsets in the stretched frame. Each entry of `pois` is one user at that POI."""

        def sample_component(count: int, variance_share: float) -> Floats:
            factors = np.where(rng.random((count, 1)) < self.far_share, FAR_OFFSET_FACTOR, 1)
            offsets_m: Floats = rng.normal(0, self.bias_m * np.sqrt(variance_share), (count, 2)) * factors
            return offsets_m

        distinct_pois, inverse = np.unique(pois, return_inverse=True)
        poi_offsets_m = sample_component(len(distinct_pois), self.place_share)
        return poi_offsets_m[inverse] + sample_component(len(pois), 1 - self.place_share)

    def sample_scatter(self, count: int, rng: np.random.Generator) -> Floats:
        """Return (count, 2) random residuals from a cluster's centre, in the stretched frame."""
        residuals_m: Floats = rng.normal(size=(count, 2)) * rng.choice(SIGMAS_M, (count, 1), p=self.weights)
        return residuals_m

    def _build_components(self) -> tuple[Floats, Floats]:
        """Return the variances and weights of the Gaussian mixture for the sum of scatter and offset."""
        offset_sigmas_m = self.bias_m * np.array([[1], [FAR_OFFSET_FACTOR]])
        variances = SIGMAS_M**2 + offset_sigmas_m**2
        weights = np.outer([1 - self.far_share, self.far_share], self.weights)
        return variances.ravel(), weights.ravel()


@formula
def compute_edge_density(distance_m: Any, variance: Any, area_m2: Any, perimeter_m: Any) -> Any:
    """Approximate the density of a uniform point in a shape plus Gaussian noise, at `distance_m` from the shape:

        exp(-d (d + 2a) / 2σ²) / (area + perimeter × I + 2π (σ² - a I)),  with I the numerator's integral over d

    The inset `a` accounts for the true position lying inside the edge, so the density falls faster than around a
    point. It approaches 0.8 σ for a large shape. For a point it is 0, and the formula is exact.
    """
    sigma_m = np.sqrt(variance)
    inset = _EDGE_INSET_SIGMAS * 2 * area_m2 / (2 * area_m2 + sigma_m * perimeter_m + 1e-9)
    integral_m = sigma_m * np.sqrt(np.pi / 2) / (1 + 0.8 * inset + 0.11 * inset**2)  # Mills' ratio, within 0.3%
    normalizer_m2 = area_m2 + perimeter_m * integral_m + 2 * np.pi * (variance - inset * sigma_m * integral_m)
    return np.exp(-0.5 * distance_m * (distance_m + 2 * inset * sigma_m) / variance) / normalizer_m2


def _compute_gaussian_densities(distance_m: Floats, variances: Floats) -> Floats:
    """Return the (distances, variances) densities of isotropic two-dimensional Gaussians."""
    densities: Floats = np.exp(-0.5 * distance_m[:, None] ** 2 / variances) / (2 * np.pi * variances)
    return densities
