"""Dense float64 versions of the fast paths, written from the formulas and sharing no code with them."""

import torch

PROFILES = {
    "laplace": lambda r: torch.exp(-r),
    "matern32": lambda r: (1 + 3**0.5 * r) * torch.exp(-(3**0.5) * r),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * torch.exp(-(5**0.5) * r),
    "rbf": lambda r: torch.exp(-(r**2) / 2),
}


def kernel(name, x, z):
    """Autograd takes the norm's gradient at zero to be zero, which is the convention for repeated rows."""
    return PROFILES[name]((x.double()[:, None] - z.double()[None]).norm(dim=2))


def kernel_sum(components, x, z):
    def scaled(points, scales):
        return points.double()[:, : len(scales)] * scales

    return sum(
        each.share * kernel(each.kernel, scaled(x, each.scales), scaled(z, each.scales))
        for each in components
    )


def gp(name, x, y, noise, queries):
    """The exact GP's mean and variance."""
    cross = kernel(name, x, queries)
    weights = torch.linalg.solve(kernel(name, x, x) + noise.diag(), cross)
    return y @ weights, 1 - (weights * cross).sum(0)


def gp_covariance(name, x, noise, queries):
    cross = kernel(name, x, queries)
    return kernel(name, queries, queries) - cross.T @ torch.linalg.solve(
        kernel(name, x, x) + noise.diag(), cross
    )


def nystrom_gp(name, x, y, noise, centres, jitter, queries):
    """The GP whose training covariance is the Nyström approximation, from its n × n matrix."""
    inner = kernel(name, centres, centres) + jitter * torch.eye(len(centres), dtype=torch.float64)
    projection = torch.linalg.solve(inner, kernel(name, centres, x))
    cross = (kernel(name, queries, centres) @ projection).T
    weights = torch.linalg.solve(kernel(name, x, centres) @ projection + noise.diag(), cross)
    return y @ weights, 1 - (weights * cross).sum(0)


def normal(*shape, seed, dtype=torch.float64):
    return torch.randn(
        *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    ).to(dtype)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
