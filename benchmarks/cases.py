"""The problems of the comparison, with the samplers that run on each and their settings.

Short pilot runs chose the settings of hopsy, tmg-hmc and BoTorch.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import orthants, polytopes, posteriordb, posteriors, travel
from benchmarks.measure import Budget, Run
from benchmarks.polytopes import RawPolytope
from benchmarks.posteriors import ModelPosterior, Posterior
from benchmarks.samplers import geodesic, nuts
from benchmarks.samplers.hopsy_walks import HopsySettings
from benchmarks.samplers.thinned_chains import PeerSettings, sample_fastest
from benchmarks.samplers.truncated_gaussians import EllipticalSettings, HarmonicSettings

DEFAULT, BARRIER = "default", "geodesic"
OUR_SAMPLERS = {DEFAULT: "pymc-geodesic", BARRIER: 'move="geodesic"'}
PEERS = {
    "hopsy": "hopsy",
    "tmg-hmc": "tmg-hmc",
    "botorch": "BoTorch",
    "nutpie": "nutpie",
    "unconstrained": "nutpie on unconstrain",
    "nuts": "NUTS, transformed",
    "nuts-potential": "NUTS with a Potential",
}
SAMPLERS = OUR_SAMPLERS | PEERS

type Sampler = Callable[[Any, range, Budget], Iterator[Run]]

_HIT_AND_RUN = "UniformCoordinateHitAndRun"
_LONG_RUN = Budget(target_ess=100_000, draws=10_000)
_MAX_BARRIER_DIM = 100
"""Above this dimension, the barrier walk takes many minutes on a dense problem."""


@dataclass(frozen=True)
class Case:
    title: str
    build: Callable[[], Any]
    samplers: dict[str, Sampler]
    budget: Budget = Budget()  # noqa: RUF009 - it is frozen.


def build_case_groups(
    polytope_directory: Path, posteriordb_directory: Path, seed: int = 0
) -> dict[str, dict[str, Case]]:
    """Return the cases by group and name. ``seed`` generates the constraints and the data."""
    load_polytope = partial(polytopes.load_polytope, polytope_directory)
    return {
        "orthants": _build_orthant_cases(seed),
        "dense": _build_dense_cases(seed),
        "models": _build_model_cases(load_polytope, seed),
        "posteriordb": {
            name: Case(
                f"posteriordb: {title}",
                partial(posteriordb.load_posterior, posteriordb_directory, name),
                {DEFAULT: geodesic.sample_posterior, "nutpie": nuts.sample_with_nutpie},
            )
            for name, (title, _, _) in posteriordb.MODELS.items()
        },
        "uniform": _build_uniform_cases(load_polytope, seed),
        "long": _build_long_cases(load_polytope, seed),
    }


def _configure_ours(*, has_barrier_row: bool = True) -> dict[str, Sampler]:
    barrier = {BARRIER: partial(geodesic.sample_posterior, move="geodesic")}
    return {DEFAULT: geodesic.sample_posterior} | (barrier if has_barrier_row else {})


def _configure_peer(*candidates: PeerSettings) -> Sampler:
    return partial(sample_fastest, candidates=candidates)


def _configure_gaussian_peers(botorch_chain_count: int = 32) -> dict[str, Sampler]:
    # hopsy repeats its factorisations for each chain, so one chain is its fastest.
    gibbs = HopsySettings("TruncatedGaussian", set_up="none", chain_count=1)
    return {
        "hopsy": _configure_peer(gibbs),
        "tmg-hmc": _configure_peer(HarmonicSettings()),
        "botorch": _configure_peer(EllipticalSettings(botorch_chain_count)),
    }


def _build_orthant_cases(seed: int) -> dict[str, Case]:
    families = {
        "orthant": ("Orthant, correlation 0.9", orthants.build_equicorrelated_orthant, 64),
        "lkj": ("Orthant, LKJ(1)", partial(orthants.build_lkj_orthant, seed=seed), 32),
        "matern": ("Signs of a Matérn field", partial(orthants.build_matern_signs, seed=seed), 32),
    }
    return {
        f"{name}{size}": Case(
            f"{title} ({size:,})",
            partial(build, size),
            _configure_ours(has_barrier_row=size <= _MAX_BARRIER_DIM)
            | _configure_gaussian_peers(chain_count)
            | {"nutpie": nuts.sample_with_nutpie},
        )
        for name, (title, build, chain_count) in families.items()
        for size in (100, 400, 1600)
    }


def _build_dense_cases(seed: int) -> dict[str, Case]:
    titles = {"gaussian": "Gaussian", "logistic": "Logistic", "student": "Student-t"}
    return {
        f"{family}{size}": Case(
            f"{title}, {3 * size:,} dense constraints ({size})",
            partial(posteriors.build_dense_regression, size, seed, family=family),
            _configure_ours(has_barrier_row=size <= _MAX_BARRIER_DIM)
            | (_configure_gaussian_peers() if family == "gaussian" else {})
            | {"unconstrained": nuts.sample_unconstrained},
        )
        for family, title in titles.items()
        for size in (20, 100, 500)
    }


def _build_model_cases(load_polytope: Callable[[str], RawPolytope], seed: int) -> dict[str, Case]:
    ours, default = _configure_ours(), _configure_ours(has_barrier_row=False)
    nutpie, potential = (
        {"nutpie": nuts.sample_with_nutpie},
        {"nuts-potential": nuts.sample_with_potential},
    )
    transformed = ours | nutpie | {"nuts": nuts.sample_transformed}

    def configure_without_transform(thinning: int, *step_sizes: float) -> dict[str, Sampler]:
        walks = [
            HopsySettings("GaussianCoordinateHitAndRun", thinning, step) for step in step_sizes
        ]
        peers = {"hopsy": _configure_peer(*walks), "unconstrained": nuts.sample_unconstrained}
        return ours | peers | potential

    def build_fluxes() -> Posterior:
        return posteriors.build_flux_posterior(load_polytope("e_coli_core"), 10, seed)

    def build_probit() -> ModelPosterior:
        model = travel.build_latent_probit()
        return ModelPosterior(model, model.free_RVs)

    convex = partial(posteriors.build_convex_curve, 30, seed)
    monotone = partial(posteriors.build_monotone_curve, 50, seed)
    nonnegative = partial(posteriors.build_nonnegative_regression, 40, seed)
    dirichlet = partial(posteriors.build_dirichlet_multinomial, 50, seed)
    distant = partial(posteriors.build_distant_regression, 20, seed)
    surface = partial(posteriors.build_monotone_surface, 50, seed)
    return {
        "convex": Case("Convex bounded curve (30)", convex, configure_without_transform(243, 3)),
        "fluxes": Case(
            "e_coli_core, 10 measurements (24)",
            build_fluxes,
            configure_without_transform(729, 3, 10),
        ),
        "monotone": Case("Monotone curve (50)", monotone, transformed),
        "nonnegative": Case("Non-negative regression (40)", nonnegative, transformed),
        "dirichlet": Case("Dirichlet-multinomial (49)", dirichlet, transformed),
        "monotone-logistic": Case(
            "Monotone, 20,000 binary outcomes (50)", partial(monotone, costly=True), ours | nutpie
        ),
        "nonnegative-logistic": Case(
            "Non-negative, 20,000 binary outcomes (40)",
            partial(nonnegative, costly=True),
            ours | nutpie,
        ),
        "distant": Case("Constraints far from the posterior (20)", distant, default | potential),
        "probit": Case("Multinomial probit, latent utilities (641)", build_probit, default),
        "surface": Case("Monotone 50 × 50 surface (2,500)", surface, default),
    }


def _build_uniform_cases(load_polytope: Callable[[str], RawPolytope], seed: int) -> dict[str, Case]:
    def configure_hit_and_run(thinning: int, **options: Any) -> HopsySettings:
        return HopsySettings(_HIT_AND_RUN, thinning, **options)

    billiard = HopsySettings("BilliardWalk", 3, step_size=8)
    configure_large = partial(configure_hit_and_run, set_up="dikin", is_set_up_charged=False)
    build_random = partial(polytopes.build_random_polytope, seed=seed)
    rows = {
        "cube": ("cube (100)", partial(polytopes.build_cube, 100), configure_hit_and_run(100)),
        "simplex": ("simplex (99)", partial(polytopes.build_simplex, 100), billiard),
        "ordering": (
            "ordering (100)",
            partial(polytopes.build_ordering, 100),
            configure_hit_and_run(1000),
        ),
        "birkhoff10": (
            "Birkhoff (81)",
            partial(polytopes.build_birkhoff, 10),
            configure_hit_and_run(324),
        ),
        "random": (
            "200 random constraints (50)",
            partial(build_random, 50, count=200),
            configure_hit_and_run(200),
        ),
        "many": ("20,000 random constraints (20)", partial(build_random, 20, count=20_000)),
        "e_coli_core": (
            "e_coli_core (24)",
            partial(load_polytope, "e_coli_core"),
            configure_hit_and_run(200),
            billiard,
        ),
        "cardiac_mit": (
            "cardiac_mit (12)",
            partial(load_polytope, "cardiac_mit"),
            configure_hit_and_run(120),
        ),
        "Acidaminococcus": (
            "Acidaminococcus (103)",
            partial(load_polytope, "Acidaminococcus"),
            configure_hit_and_run(1030),
        ),
        "birkhoff30": (
            "Birkhoff (841)",
            partial(polytopes.build_birkhoff, 30),
            configure_large(8000),
        ),
        "iJO1366": ("iJO1366 (582)", partial(load_polytope, "iJO1366"), configure_large(12_000)),
    }
    return {
        name: _build_uniform_case(f"Uniform: {title}", build, walks)
        for name, (title, build, *walks) in rows.items()
    }


def _build_long_cases(load_polytope: Callable[[str], RawPolytope], seed: int) -> dict[str, Case]:
    rows = {
        "cardiac_mit": ("cardiac_mit", 12, partial(load_polytope, "cardiac_mit")),
        "simplex": ("simplex", 15, partial(polytopes.build_simplex, 16)),
        "e_coli_core": ("e_coli_core", 24, partial(load_polytope, "e_coli_core")),
        "birkhoff": ("Birkhoff", 25, partial(polytopes.build_birkhoff, 6)),
        "random": (
            "140 random constraints",
            35,
            partial(polytopes.build_random_polytope, 35, seed, count=140),
        ),
    }
    cases = {}
    for name, (title, dim, build) in rows.items():
        walks = [
            HopsySettings(_HIT_AND_RUN, (8 if dim < 25 else 4) * dim, is_set_up_charged=False),
            HopsySettings("BilliardWalk", 2, step_size=8, is_set_up_charged=False),
        ]
        case = _build_uniform_case(f"Uniform, ESS 100,000: {title} ({dim})", build, walks)
        cases[f"{name}-long"] = replace(case, budget=_LONG_RUN)
    return cases


def _build_uniform_case(
    title: str, build: Callable[[], RawPolytope], walks: list[HopsySettings]
) -> Case:
    peers = {"hopsy": _configure_peer(*walks)} if walks else {}
    return Case(title, build, {DEFAULT: geodesic.sample_uniform} | peers)
