import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.sparse import eye_array
from scipy.spatial import ConvexHull, HalfspaceIntersection

from pymc_geodesic import Polytope, constrain, plot_polytope
from pymc_geodesic.diagnostics import outline
from pymc_geodesic.linalg.highs import SolverError
from tests.diagnostics.traces import build_trace


def get_outline_vertices(axis):
    return axis.patches[0].get_xy()[:-1]


def compute_area(points):
    """Return the signed area, which is positive if the points are in anticlockwise order."""
    x, y = (points - points[0]).T
    return (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def build_centre_trace(polytope):
    return build_trace(x=np.tile(polytope.centre, (1, 10, 1)))


@pytest.mark.parametrize("units", [(1, 1), (1e-8, 1e6)])
def test_outline_is_hull_of_projected_vertices(units):
    A = np.random.default_rng(0).standard_normal((40, 4))
    vertices = HalfspaceIntersection(np.c_[A, -np.ones(40)], np.zeros(4)).intersections
    hull = ConvexHull(vertices[:, [0, 2]])
    polytope = Polytope(A / [units[0], 1, units[1], 1], 1)
    actual = (
        get_outline_vertices(plot_polytope(build_centre_trace(polytope), polytope, x=0, y=2))
        / units
    )
    assert (actual @ hull.equations[:, :2].T + hull.equations[:, 2]).max() < 1e-6
    assert compute_area(actual) == pytest.approx(hull.volume, rel=5e-3)


def test_large_simplex_needs_few_linear_programs(monkeypatch):
    calls, solve = [], outline.solve_lp
    monkeypatch.setattr(outline, "solve_lp", lambda *a, **k: calls.append(1) or solve(*a, **k))
    polytope = Polytope(A_eq=np.ones(2000), b_eq=1, lb=0)
    actual = get_outline_vertices(
        plot_polytope(build_centre_trace(polytope), polytope, x=3, y=1999)
    )
    assert compute_area(actual) == pytest.approx(0.5)
    assert len(calls) <= 12


def test_solver_failure_is_not_drawn_as_unbounded(monkeypatch):
    def raise_error(*arguments, **options):
        raise SolverError("HiGHS ended with the status kTimeLimit")

    monkeypatch.setattr(outline, "solve_lp", raise_error)
    reduced = Polytope([1, 1], 1, lb=0).reduced
    projection = outline.Projection(reduced, eye_array(2, format="csr"), np.zeros(2))
    with pytest.raises(SolverError, match=r"(?s)kTimeLimit.*outline"):
        projection.compute_extent()


def test_cone_is_clipped_outside_view():
    x = np.sort(np.random.default_rng(0).exponential(size=(2, 50, 2)))
    axis = plot_polytope(build_trace(x=x), Polytope([1, -1], 0, lb=0), x=0, y=1)
    (left, right), (bottom, top) = axis.get_xlim(), axis.get_ylim()
    actual = get_outline_vertices(axis)
    in_view = ((actual > [left, bottom]) & (actual < [right, top])).all(axis=1)
    np.testing.assert_allclose(np.unique(actual[in_view].round(9), axis=0), [[0, 0]])
    assert right > x[..., 0].max() and top > x[..., 1].max()


def test_zoom_resolves_vertex_near_narrow_posterior():
    x = 1 - 1e-6 * np.random.default_rng(0).random((2, 50, 2))
    axis = plot_polytope(build_trace(x=x), Polytope(lb=[0, 0], ub=1), x=0, y=1, zoom=True)
    assert np.ptp(axis.get_xlim()) < 2e-6
    np.testing.assert_allclose(get_outline_vertices(axis).max(axis=0), 1, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("x", "y", "low", "high"),
    [(0, 1, [0, 0], [1, 1]), (2, 0, [7, 0], [7, 1]), (2, 2, [7, 7], [7, 7])],
)
def test_degenerate_projections(x, y, low, high):
    polytope = Polytope(A_eq=[1, 1, 0], b_eq=1, lb=[0, 0, 7], ub=[1, 1, 7])
    actual = plot_polytope(build_centre_trace(polytope), polytope, x=x, y=y).patches[0].get_xy()
    np.testing.assert_allclose([actual.min(0), actual.max(0)], [low, high], atol=1e-9)
    assert compute_area(actual) == pytest.approx(0, abs=1e-9)


@pytest.fixture
def posterior():
    coords = {"price": ["$_$", r"$\bad{$", "c"]}
    with pm.Model(coords=coords) as model:
        w = pm.Dirichlet("w", np.ones(3), dims="price")
        pm.HalfNormal("sigma")
        pm.Deterministic("spread", 2 * (w[0] - w[1]) + 1)
        pm.Deterministic("odds", pt.exp(w[0]))
        constrain("cap", w <= 0.5)
    rng = np.random.default_rng(0)
    w = (1 - rng.dirichlet(np.ones(3), (2, 50))) / 2
    draws = {"spread": 2 * (w[..., 0] - w[..., 1]) + 1, "odds": np.exp(w[..., 0])}
    diverging, sigma = w[..., 0] > 0.45, 1 + rng.random((2, 50))
    return build_trace(coords, {"w": ["price"]}, diverging, w=w, sigma=sigma, **draws), model


def test_labels_with_dollar_signs(posterior):
    axis = plot_polytope(*posterior, x="w[$_$]", y=r"w[$\bad{$]")
    axis.figure.canvas.draw()
    assert axis.get_xlabel() == "w[$_$]"
    assert compute_area(get_outline_vertices(axis)) == pytest.approx(1 / 8)
    w = posterior[0].posterior["w"].values.reshape(-1, 3)[:, :2]
    draws, divergences = axis.lines
    np.testing.assert_array_equal(draws.get_xydata(), w)
    np.testing.assert_array_equal(divergences.get_xydata(), w[w[:, 0] > 0.45])


def test_linear_deterministic_against_unconstrained_variable(posterior):
    axis = plot_polytope(*posterior, x="spread", y="sigma")
    (left, bottom), (right, top) = (
        get_outline_vertices(axis).min(0),
        get_outline_vertices(axis).max(0),
    )
    assert (left, right) == pytest.approx((0, 2))
    assert bottom < axis.get_ylim()[0] < axis.get_ylim()[1] < top


@pytest.mark.parametrize(("x", "message"), [("w[d]", r"look like.*w\[c\]"), ("odds", "not linear")])
def test_invalid_coordinate_is_named(posterior, x, message):
    with pytest.raises(ValueError, match=message):
        plot_polytope(*posterior, x=x, y="sigma")


def test_default_axes_are_first_varying_coordinates():
    polytope = Polytope(lb=0, ub=[0, 1, 0, 1, 1], names=list("abcde"))
    for given, expected in [((), ("b", "d")), (("b",), ("b", "d")), ((4,), ("e", "b"))]:
        axis = plot_polytope(build_centre_trace(polytope), polytope, *given)
        assert (axis.get_xlabel(), axis.get_ylabel()) == expected
