"""The isometric embedding of the polytope in Euclidean space, from which its geometry is computed.

The map ``u ↦ (√w log s(u), M^½ u)`` is an isometry: its Jacobian ``J`` has ``JᵀJ = G``. In the
ambient space every quantity is of order one, for any units and any slacks, and no trial point of a
solver can be outside the polytope.
"""

from dataclasses import dataclass

import numpy as np

from pymc_geodesic.common.arrays import Floats


@dataclass(frozen=True)
class Embedding:
    """The embedded manifold, translated so that a base point is at the origin.

    Ambient points and vectors lie along the last axis, and leading axes broadcast.
    """

    normals: Floats
    """``Â``: the normal of each constraint, divided by its slack at the base point."""
    root_weights: Floats
    root_M: Floats
    """Any matrix ``L`` with ``LᵀL = M``."""

    @property
    def origin(self) -> Floats:
        """The image of the base point."""
        return np.zeros(len(self.normals) + len(self.root_M))

    def embed_displacement(self, displacement: Floats) -> Floats:
        """Return the image of the point at `displacement` from the base point."""
        log_slacks = np.log1p(-self.normals @ displacement)
        return np.concatenate([self.root_weights * log_slacks, self.root_M @ displacement])

    def compute_displacement(self, point: Floats) -> Floats:
        """Invert `embed_displacement` at the ambient `point`."""
        # Slacks are linear in u, so J u is known exactly at the point.
        tangent, log_slacks = point.copy(), self._compute_log_slacks(point)
        tangent[..., : len(self.normals)] = -self.root_weights * np.expm1(-log_slacks)
        return self.pull_back(point, tangent)

    def compute_jacobian(self, point: Floats) -> Floats:
        """Return ``J``, which maps vectors of the polytope to tangent vectors at `point`."""
        row_scales = self.root_weights * np.exp(-self._compute_log_slacks(point))
        constant_rows = np.broadcast_to(self.root_M, point.shape[:-1] + self.root_M.shape)
        return np.concatenate([-row_scales[..., None] * self.normals, constant_rows], axis=-2)

    def compute_tangent_basis(self, point: Floats) -> Floats:
        """Return an orthonormal basis of the tangent space at `point`, as rows."""
        return np.linalg.qr(self.compute_jacobian(point)).Q.mT

    def pull_back(self, point: Floats, vector: Floats) -> Floats:
        """Return the vector that ``J`` maps to the tangential component of `vector` at `point`."""
        Q, R = np.linalg.qr(self.compute_jacobian(point))
        return np.linalg.solve(R, Q.mT @ vector[..., None])[..., 0]

    def apply_hessian(self, first: Floats, second: Floats) -> Floats:
        """Return the embedding's second derivative along two tangent vectors.

        Only the logarithmic components are nonzero.
        """
        derivative = -first * second
        derivative[..., : len(self.normals)] /= self.root_weights
        derivative[..., len(self.normals) :] = 0
        return derivative

    def compute_transport_rate(self, point: Floats, velocity: Floats, vectors: Floats) -> Floats:
        """Return the derivative of the rows of `vectors` under parallel transport (Lemma 47).

        It is the second fundamental form: the normal component of `apply_hessian`.
        """
        basis = self.compute_tangent_basis(point)
        derivative = self.apply_hessian(velocity[..., None, :], vectors)
        return derivative - derivative @ basis.mT @ basis

    def compute_curvature(self, point: Floats, frame: Floats, v: Floats, w: Floats) -> Floats:
        """Return the matrix of ``⟨R(xᵢ, v) w, xⱼ⟩`` over the rows ``x`` of `frame` (Lemma 48)."""
        basis = self.compute_tangent_basis(point)
        v, w = v[..., None, :], w[..., None, :]
        along_v, along_w = (self.apply_hessian(frame, vector) @ basis.mT for vector in (v, w))
        tangential = self.apply_hessian(v, w) @ basis.mT @ basis
        return along_w @ along_v.mT - self.apply_hessian(frame, tangential) @ frame.mT

    def _compute_log_slacks(self, point: Floats) -> Floats:
        """Return the log of each slack at `point` divided by its value at the base point."""
        return point[..., : len(self.normals)] / self.root_weights
