"""Flux polytopes from cobra models."""

from importlib.resources import files

import numpy as np
import pymc as pm
import pytest
from scipy import sparse
from scipy.optimize import linprog

from pymc_geodesic import (
    InfeasibleError,
    Polytope,
    PolytopeUniform,
    UnboundedError,
    constrain,
    slacks,
)
from pymc_geodesic.linalg.conditioning import condition_rows
from pymc_geodesic.presolve import require_bounded
from tests.model.oracles import assert_matches, sample_chains, stack_draws
from tests.montecarlo import assert_converged

cobra = pytest.importorskip("cobra")


def load_bundled_model(name):
    return cobra.io.read_sbml_model(str(files("cobra.data") / f"{name}.xml.gz"))


@pytest.fixture(scope="module")
def textbook():
    return load_bundled_model("textbook")


@pytest.fixture
def branch_model():
    """``supply = left + right``, where only ``left`` is reversible."""
    model, pool = cobra.Model(), cobra.Metabolite("pool")
    for name, sign, lower in (("supply", 1, 0), ("left", -1, -1), ("right", -1, 0)):
        reaction = cobra.Reaction(name, lower_bound=lower, upper_bound=np.inf)
        model.add_reactions([reaction])
        reaction.add_metabolites({pool: sign})
    model.reactions.supply.upper_bound = 4
    return model


def rescale_units(constraints, seed):
    rng = np.random.default_rng(seed)
    rows, columns = (10 ** rng.uniform(-12, 12, size) for size in constraints.A_eq.shape)
    matrix = sparse.diags_array(rows) @ constraints.A_eq @ sparse.diags_array(columns)
    order = rng.permutation(len(columns))
    lb, ub = ((bound / columns)[order] for bound in (constraints.lb, constraints.ub))
    return Polytope(A_eq=matrix.tocsc()[:, order], b_eq=0, lb=lb, ub=ub)


def test_textbook_flux_ranges_match_cobra(textbook):
    polytope = Polytope.from_cobra(textbook)
    assert polytope.names == [reaction.id for reaction in textbook.reactions]
    assert (polytope.dim, len(polytope.fixed)) == (24, 8)
    assert polytope.contains(textbook.optimize().fluxes[::-1])
    r = polytope.reduced
    assert r.A.shape[0] == 0
    ranges = cobra.flux_analysis.flux_variability_analysis(
        textbook, fraction_of_optimum=0, processes=1
    )
    bounds = np.column_stack([r.lower, r.upper])
    for row, offset, expected in zip(
        r.postsolve_map.toarray(), r.offset, ranges.to_numpy(), strict=True
    ):
        actual = [s * linprog(s * row, A_eq=r.E, b_eq=r.f, bounds=bounds).fun for s in (1, -1)]
        assert offset + np.array(actual) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_textbook_in_other_units(textbook, seed):
    polytope = rescale_units(Polytope.from_cobra(textbook).constraints, seed)
    assert (polytope.dim, len(polytope.fixed)) == (24, 8)


def test_model_without_glucose_is_infeasible(textbook):
    with textbook, pytest.raises(InfeasibleError, match=r"conflict: ATPM >= 8\.39"):
        textbook.reactions.EX_glc__D_e.lower_bound = 0
        Polytope.from_cobra(textbook)


def test_added_constraints_and_variables(branch_model):
    supply, left, right = branch_model.reactions
    excess = branch_model.problem.Variable("excess", ub=1)
    branch_model.add_cons_vars(
        [
            excess,
            branch_model.problem.Constraint(
                left.flux_expression - right.flux_expression - excess, lb=0, ub=0
            ),
            branch_model.problem.Constraint(
                supply.forward_variable + supply.reverse_variable, lb=1, ub=3
            ),
        ]
    )
    polytope = Polytope.from_cobra(branch_model)
    assert (polytope.names, polytope.dim) == (["supply", "left", "right", "excess"], 2)
    assert polytope.contains([2, -1, 3, -4])
    assert not polytope.contains([[4, 2, 2, 0], [0, 0, 0, 0], [2, 2, 0, 2], [2, 1, 1, 1]]).any()


def test_infinite_bounds(branch_model):
    branch_model.reactions.left.lower_bound = -np.inf
    polytope = Polytope.from_cobra(branch_model)
    with pytest.raises(UnboundedError, match=r"left|right"):
        require_bounded(polytope.constraints, polytope.reduced)


def test_unsupported_models_raise(branch_model):
    left = branch_model.reactions.left
    with branch_model, pytest.raises(ValueError, match="not linear in the net flux"):
        total = left.forward_variable + left.reverse_variable
        branch_model.add_cons_vars(branch_model.problem.Constraint(total, lb=1))
        Polytope.from_cobra(branch_model)
    with branch_model, pytest.raises(ValueError, match="'switch' is binary"):
        branch_model.add_cons_vars(branch_model.problem.Variable("switch", type="binary"))
        Polytope.from_cobra(branch_model)
    with pytest.raises(TypeError, match=r"cobra\.Model"):
        Polytope.from_cobra("textbook")


@pytest.mark.slow
def test_genome_scale():
    polytope = Polytope.from_cobra(load_bundled_model("iJO1366"))
    assert polytope.dim == rescale_units(polytope.constraints, seed=0).dim == 582
    assert polytope.contains(polytope.centre)
    r = polytope.reduced
    E, _ = condition_rows(r.E, r.f, r.scale)
    scaled = E.toarray() * r.scale
    assert np.linalg.cond(scaled / np.linalg.norm(scaled, axis=1, keepdims=True)) < 1e5
    assert E.nnz < 1.2 * r.E.nnz


def test_solver_variable_bounds_are_read():
    model = cobra.io.load_model("textbook")
    model.reactions.CS.forward_variable.ub = 3
    model.reactions.PGK.reverse_variable.ub = 10
    polytope = Polytope.from_cobra(model)
    c, x = (
        polytope.constraints,
        polytope.sample(50, random_seed=0, progressbar=False).posterior["x"],
    )
    assert (c.ub[c.names.index("CS")], c.lb[c.names.index("PGK")]) == (3, -10)
    assert x.sel(x_dim_0="CS").max() <= 3 and x.sel(x_dim_0="PGK").min() >= -10


def cap_total_flux(model, weights, **bounds):
    pairs = zip(model.reactions, np.broadcast_to(weights, len(model.reactions)), strict=True)
    total = sum(w * (r.forward_variable + r.reverse_variable) for r, w in pairs)
    model.add_cons_vars(model.problem.Constraint(total, name="total", **bounds))
    return Polytope.from_cobra(model)


def build_inflow_model(inflow_count):
    """Return a model of reversible inflows that sum to an irreversible outflow."""
    model, pool = cobra.Model(), cobra.Metabolite("pool")
    for index, sign in enumerate([1] * inflow_count + [-1]):
        reaction = cobra.Reaction(f"r{index}", lower_bound=min(-10 * sign, 0), upper_bound=10)
        model.add_reactions([reaction])
        reaction.add_metabolites({pool: sign})
    return model


def draw_capped_by_rejection(weights):
    """Draw from the inflows' own L1 ball, and keep the draws whose outflow is feasible too."""
    rng, count, n = np.random.default_rng(0), 400_000, len(weights) - 1
    fractions = rng.dirichlet(np.ones(n + 1), count)[:, :n] * rng.choice([-1, 1], (count, n))
    x = np.column_stack([inflows := 6 * fractions / weights[:n], inflows.sum(axis=1)])
    return x[(x[:, -1] >= 0) & (np.abs(x) @ weights <= 6)]


@pytest.mark.parametrize("inflow_count", [2, 10])
def test_total_flux_cap_matches_rejection_sampling(inflow_count):
    weights = np.r_[np.resize([1.0, 2.0], inflow_count), 1]
    polytope = cap_total_flux(build_inflow_model(inflow_count), weights, lb=0, ub=6)
    idata = polytope.sample(random_seed=0, progressbar=False)
    x, exact = idata.posterior["x"].values, draw_capped_by_rejection(weights)
    assert idata.sample_stats["diverging"].mean() < 0.005
    assert_matches(np.concatenate([x, abs(x)], axis=-1), np.hstack([exact, abs(exact)]))
    assert polytope.contains(exact[:100]).all()
    assert not polytope.contains(exact[0] * 6.01 / (abs(exact[0]) @ weights))


@pytest.mark.slow
@pytest.mark.parametrize("within", [False, True])
def test_long_cap_in_model_matches_rejection_sampling(within):
    polytope = cap_total_flux(build_inflow_model(10), 1, ub=6)
    with pm.Model() as model:
        if within:
            constrain("cell", pm.Flat("x", shape=11), within=polytope)
        else:
            PolytopeUniform("x", polytope)
    assert_matches(stack_draws(sample_chains(model), "x"), draw_capped_by_rejection(np.ones(11)))


def test_tight_cap_on_textbook(textbook):
    with textbook:
        textbook.reactions.Biomass_Ecoli_core.lower_bound = 0.5
        min_total_flux = cobra.flux_analysis.pfba(textbook, fraction_of_optimum=0).objective_value
        with textbook, pytest.raises(InfeasibleError, match="conflict"):
            cap_total_flux(textbook, 1, ub=0.99 * min_total_flux)
        polytope = cap_total_flux(textbook, 1, ub=1.1 * min_total_flux)
    idata = polytope.sample(random_seed=0, progressbar=False)
    assert_converged(x := idata.posterior["x"].values)
    cap_slacks = slacks(idata, polytope).posterior["caps"].values[..., 0]
    np.testing.assert_allclose(cap_slacks, 1.1 * min_total_flux - abs(x).sum(axis=-1), atol=1e-9)
    assert cap_slacks.min() > 0
