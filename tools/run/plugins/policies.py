"""Finding the policy that a scenario or a flag names."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

from npucc.errors import Error, suggestion
from npucc.tools.run.plugins.extensions import Policy, Waiting
from npucc.tools.run.plugins.loading import Plugin, defined, guarded, place_of


def policy_named(name: str, built_in: Sequence[str], plugins: Iterable[Plugin]) -> Policy | None:
    """Give a plugin's policy, with its rank checked, or None for a built-in one."""
    policies = {each.name: each for each in defined(plugins, Policy)}
    if name in built_in:
        return None
    if name not in policies:
        known = [*built_in, *policies]
        raise Error(
            f"There is no policy {name!r}.{suggestion(name, known)} Use {' or '.join(known)}, or "
            "give the --plugin that defines it."
        )
    return Policy(name, _checked(policies[name]), policies[name].preempts)


def _checked(policy: Policy) -> Callable[[Waiting], Any]:
    own = guarded(subject := f"The policy '{policy.name}'", policy.rank)

    def rank(waiting: Waiting) -> tuple[Real, ...]:
        numbers = given if isinstance(given := own(waiting), tuple) else (given,)
        if not all(isinstance(each, Real) and each == each for each in numbers):
            raise Error(
                f"{subject} at {place_of(policy.rank)} gives {given!r}. Return a number, or a "
                "tuple of numbers."
            )
        return numbers

    return rank
