"""Factorisations and solvers of small matrices, as one step of whole-matrix work for each column.

The chip cannot raise an error, so a singular matrix gives infinities or NaN.
"""

from typing import Any

import torch
from torch import Tensor

from npucc.compiler.frontend.builder import Unsupported
from npucc.compiler.frontend.ops.registry import aten, decomposes, lowers

_MOST_COLUMNS = 128  # each takes several kernels


def _steps(count: int) -> range:
    if count > _MOST_COLUMNS:
        raise Unsupported(f"on more than {_MOST_COLUMNS} columns")
    return range(count)


def _numbers(x: Tensor, dim: int) -> Tensor:
    """Number the rows (`dim` -2) or the columns (-1) of a matrix, in a shape that broadcasts."""
    numbers = torch.arange(x.shape[dim], device=x.device)
    return numbers.unsqueeze(1) if dim == -2 else numbers


def _no_error(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[:-2], dtype=torch.int32)


@lowers(aten._linalg_check_errors.default)
def unchecked(*_: object, is_matrix: bool) -> None:
    return None


@decomposes(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x, rows = b.expand(*batch, *b.shape[-2:]).clone(), _numbers(a, -2)
    for step in _steps(a.shape[-1])[:: -1 if upper else 1]:
        column, known = a[..., step : step + 1], x[..., step : step + 1, :]
        known = known if unitriangular else known / column[..., step : step + 1, :]
        rest = torch.where(rows < step if upper else rows > step, x - column * known, x)
        x = torch.where(rows == step, known, rest)
    return x


@decomposes(aten.triangular_solve.default)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:]).clone()


@decomposes(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    x, rows, columns = (a.mT if upper else a).clone(), _numbers(a, -2), _numbers(a, -1)
    for step in _steps(a.shape[-1]):
        column = x[..., step : step + 1]
        column = torch.where(rows >= step, column / column[..., step : step + 1, :].sqrt(), 0)
        x = torch.where(
            columns == step, column, torch.where(columns > step, x - column * column.mT, x)
        )
    return x.mT.clone() if upper else x, _no_error(a)


@decomposes(aten.cholesky.default)
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return cholesky_ex(a, upper=upper)[0]


@decomposes(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@decomposes(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(_identity(factor), factor, upper)


def _identity(a: Tensor) -> Tensor:
    return (_numbers(a, -2) == _numbers(a, -1)).to(a.dtype)


def _factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """Give L and U in one matrix, by partial pivoting, and the swaps as LAPACK numbers them."""
    x, rows, columns = a.clone(), _numbers(a, -2), _numbers(a, -1)
    swaps = [a.new_zeros(*a.shape[:-2], 0, dtype=torch.int32)]
    for step in _steps(min(a.shape[-2:])):
        best = torch.where(rows >= step, x[..., step : step + 1].abs(), -1).argmax(-2, True)
        x = _swapped(x, step, best)
        pivot, column = x[..., step : step + 1, :], x[..., step : step + 1]
        lead = pivot[..., step : step + 1]
        factors = torch.where(lead == 0, column, column / lead)
        below = torch.where(
            columns == step, factors, torch.where(columns > step, x - factors * pivot, x)
        )
        x = torch.where(rows > step, below, x)
        swaps.append(best[..., 0].int() + 1)
    return x, torch.cat(swaps, -1)


def _swapped(x: Tensor, row: int, other: Tensor) -> Tensor:
    rows = _numbers(x, -2)
    chosen = torch.where(rows == other, x, 0).sum(-2, True)
    return torch.where(rows == row, chosen, torch.where(rows == other, x[..., row : row + 1, :], x))


def _permuted(x: Tensor, swaps: Tensor) -> Tensor:
    for step in _steps(swaps.shape[-1]):
        x = _swapped(x, step, swaps[..., step, None, None] - 1)
    return x


@decomposes(aten.linalg_lu_factor_ex.default)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot:
        raise Unsupported("without pivoting")
    both, swaps = _factor(a)
    is_zero = both.diagonal(0, -2, -1) == 0
    first_zero = (is_zero.cumsum(-1) == 0).sum(-1) + 1
    return both, swaps, torch.where(is_zero.any(-1), first_zero, 0).int()


@decomposes(aten.lu_unpack.default)
def lu_unpack(both: Tensor, swaps: Tensor, has_data: bool = True, has_swaps: bool = True) -> Any:
    count, nothing, rows = min(both.shape[-2:]), both.new_zeros(0), _numbers(both, -2)
    identity = (rows == rows.mT).to(both.dtype).expand(*both.shape[:-1], -1)
    lower = torch.where(rows > _numbers(both, -1), both, _identity(both))[..., :count]
    factors = (lower.clone(), both[..., :count, :].triu()) if has_data else (nothing, nothing)
    return _permuted(identity, swaps).mT.clone() if has_swaps else nothing, *factors


@decomposes(aten.linalg_lu.default)
def lu(a: Tensor, *, pivot: bool = True) -> Any:
    return lu_unpack(*lu_factor(a, pivot=pivot)[:2])


@decomposes(aten.linalg_lu_solve.default)
def lu_solve(
    both: Tensor, swaps: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(both, swaps, b.mT, adjoint=not adjoint).mT
    if not adjoint:
        x = solve_triangular(both, _permuted(b, swaps), upper=False, unitriangular=True)
        return solve_triangular(both, x, upper=True)
    x = solve_triangular(both.mT, b, upper=False)
    x = solve_triangular(both.mT, x, upper=True, unitriangular=True)
    return _permuted(_identity(both), swaps).mT @ x


@decomposes(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    both, swaps, problems = lu_factor(a)
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    x = lu_solve(both, swaps, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, both, swaps, problems


@decomposes(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    both, swaps, problems = lu_factor(a)
    return lu_solve(both, swaps, _identity(a).expand_as(a)), problems


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    both, swaps = _factor(a)
    is_kept = swaps == torch.arange(1, swaps.shape[-1] + 1, device=a.device)
    diagonal = both.diagonal(0, -2, -1)
    return torch.where(is_kept, diagonal, -diagonal), both, swaps


@decomposes(aten._linalg_det.default)
def determinant(a: Tensor) -> Any:
    diagonal, *factors = _signed_diagonal(a)
    return diagonal.prod(-1), *factors


@decomposes(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> Any:
    diagonal, *factors = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factors
