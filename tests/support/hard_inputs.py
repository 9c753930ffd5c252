"""Inputs like a trained model's, in which the terms of dS = P * (dP - delta) nearly cancel."""


def with_means(case):
    """Every output is close to V's mean, and K's mean multiplies whatever is left in a row's sum of dS."""
    return case.but(q=case.q * 0.3, k=case.k + 1, v=case.v + 1)


def with_peaks(case):
    """A few keys take most of each row's weight."""
    return case.but(q=case.q * 4, k=case.k * 2)


def with_a_heavy_first_key(case):
    """Every row gives most of its weight to key 0, and K has channels that are large in all keys."""
    q, k = case.q.clone(), case.k.clone()
    q[..., 0], k[..., 0] = q.shape[-1] ** 0.5, 0
    k[..., 0, :, 0] = 12
    q[..., 1:9], k[..., 1:9] = 0, 30
    return case.but(q=q, k=k)


HARD_INPUTS = {"means": with_means, "peaks": with_peaks, "heavy-first-key": with_a_heavy_first_key}
