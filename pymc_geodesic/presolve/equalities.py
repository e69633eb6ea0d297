"""Detection of dependent equalities, and of variables that the equalities fix together."""

import numpy as np
from scipy.sparse import csr_array, dok_array

from pymc_geodesic.common.arrays import Floats
from pymc_geodesic.common.errors import InfeasibleError
from pymc_geodesic.linalg import csr
from pymc_geodesic.linalg.balance import balance_matrix
from pymc_geodesic.linalg.echelon import (
    Echelon,
    find_null_vector,
    find_particular_solution,
    reduce_to_echelon,
)
from pymc_geodesic.linalg.roundoff import FEASIBILITY_TOLERANCE, snap_to_zero
from pymc_geodesic.presolve.system import System
from pymc_geodesic.presolve.units import compute_natural_units


def drop_dependent_equalities(system: System, row_error: float = 0.0) -> tuple[Echelon, Floats]:
    """Drop the dependent equalities, and return the echelon form and its columns' units."""
    n, rows = system.n, system.equalities
    matrix = system.matrix[rows]
    units = balance_matrix(matrix)[:n]
    matrix = csr.scale_matrix(matrix, np.ones(len(rows)), units)
    limits, magnitudes = system.limits[0, n + rows], system.magnitudes[0, n + rows]
    echelon = reduce_to_echelon(matrix, limits, magnitudes, row_error=row_error)
    dependent = [i for i, row in enumerate(echelon.rows) if not row]
    # A row's error shifts it by that fraction of its terms, which can far exceed its limit.
    typical_magnitude = (
        np.max(compute_natural_units(system)[:n] / units) if row_error and dependent else 0.0
    )
    for i in dependent:
        tolerance = (
            max(FEASIBILITY_TOLERANCE, row_error) * echelon.magnitudes[i]
            + echelon.get_tolerance(i) * typical_magnitude
        )
        if abs(echelon.rhs[i]) > tolerance:
            raise InfeasibleError
    system.drop_rows(rows[dependent])
    return echelon, units


def drop_nearly_dependent_equalities(system: System, row_error: float) -> csr_array:
    """Drop equalities that are dependent to within ``row_error``, and return their remainders.

    A remainder is the row's difference from a combination of those kept. Its last column is the
    difference in the right-hand side.
    """
    remainders = dok_array((len(system.equalities), system.n + 1))
    echelon, units = drop_dependent_equalities(system, row_error)
    for i, row in echelon.remainders.items():
        columns = list(row)
        values = np.real(list(row.values())) / units[columns]
        remainders[i, [*columns, system.n]] = np.append(values, echelon.rhs[i])
    return remainders.tocsr()


def resolve_equalities(system: System) -> bool:
    """Drop dependent equalities and fix determined variables. Return whether any is fixed."""
    n = system.n
    if len(system.equalities) < 2:
        return bool(system.is_fixed[:n].any())
    echelon, units = drop_dependent_equalities(system)
    fixed = (find_null_vector(echelon, n) == 0).nonzero()[0]
    if len(fixed):
        values, magnitudes = find_particular_solution(echelon, n)
        limits = np.tile(snap_to_zero(values, magnitudes)[fixed], (2, 1))
        system.tighten_limits(fixed, limits, np.tile(magnitudes[fixed], (2, 1)), 1 / units[fixed])
        system.fix_equal_limits()
    return bool(system.is_fixed[:n].any())
