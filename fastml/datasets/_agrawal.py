"""The synthetic loan applicants of Agrawal, Imielinski and Swami, on which SLIQ and SPRINT were evaluated."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from fastml._core.parameters import check_integer, check_number
from fastml._core.typing import Array, Float64Array

_N_FUNCTIONS = 10
# The inclusive range of each numeric feature. Monetary values are in thousands.
_SALARY_RANGE = (20, 150)
_COMMISSION_RANGE = (10, 75)
_AGE_RANGE = (20, 80)
_HOUSE_YEARS_RANGE = (1, 30)
_LOAN_RANGE = (0, 500)
# The commission is 0 from this salary upward.
_COMMISSION_SALARY_THRESHOLD = 75
_N_EDUCATION_LEVELS = 5
_N_CAR_MAKES = 20
_N_ZIPCODES = 9
# The ages at which the second and the third age group begin.
_AGE_GROUP_BOUNDARIES = (40, 60)


def make_agrawal(
    n_samples: int = 1000, function: int = 7, perturbation: float = 0.05, random_state: Any = None
) -> tuple[NDArray[np.float64], NDArray[Any]]:
    """Generate loan applicants with nine features, in two classes that one of ten classification functions defines.

    Parameters
    ----------
    n_samples : int, default=1000
        The number of applicants.
    function : int, default=7
        The classification function, from 1 to 10.
    perturbation : float, default=0.05
        The noise level, from 0 to 1. After labeling, each numeric feature is shifted at random by up to this fraction
        of its range.
    random_state : int or RandomState, default=None
        The seed for all random draws. An int makes the result reproducible.

    Returns
    -------
    X : ndarray of shape (n_samples, 9)
        The features salary, commission, age, elevel, car, zipcode, hvalue, hyears and loan. Monetary values are in
        thousands. Columns 3, 4 and 5 are categorical.
    y : ndarray of shape (n_samples,)
        0 where the function's condition holds, and otherwise 1.

    Examples
    --------
    >>> from fastml.datasets import make_agrawal
    >>> X, y = make_agrawal(500, function=1, perturbation=0, random_state=0)
    >>> bool(((X[:, 2] >= 40) & (X[:, 2] < 60) == y).all())
    True
    """
    n_samples = check_integer("n_samples", n_samples, 1)
    if check_integer("function", function, 1) > _N_FUNCTIONS:
        raise ValueError(f"function must be from 1 to {_N_FUNCTIONS}; got {function}.")
    if check_number("perturbation", perturbation, allow_zero=True) > 1:
        raise ValueError(f"perturbation must be from 0 to 1; got {perturbation}.")
    rng = np.random.default_rng(check_random_state(random_state).randint(2**31))

    salary = rng.uniform(*_SALARY_RANGE, n_samples)
    age = rng.integers(*_AGE_RANGE, n_samples, endpoint=True)
    education_level = rng.integers(_N_EDUCATION_LEVELS, size=n_samples)
    commission = rng.uniform(*_COMMISSION_RANGE, n_samples) * (salary < _COMMISSION_SALARY_THRESHOLD)
    car_make = rng.integers(1, _N_CAR_MAKES, n_samples, endpoint=True)
    zipcode = rng.integers(_N_ZIPCODES, size=n_samples)
    house_years = rng.integers(*_HOUSE_YEARS_RANGE, n_samples, endpoint=True)
    loan = rng.uniform(*_LOAN_RANGE, n_samples)
    mean_house_value = (_N_ZIPCODES - zipcode) * 100
    house_value = mean_house_value * rng.uniform(0.5, 1.5, n_samples)

    satisfies_condition = _evaluate_function(
        function, salary, commission, age, education_level, house_value, house_years, loan
    )
    y = np.logical_not(satisfies_condition).astype(np.int64)

    def perturb(values: Array, low: Any, high: Any) -> Float64Array:
        noise = perturbation * (high - low) * rng.uniform(-1, 1, n_samples)
        return np.clip(values + noise, low, high)

    columns = (
        perturb(salary, *_SALARY_RANGE),
        perturb(commission, *_COMMISSION_RANGE) * (commission > 0),
        perturb(age, *_AGE_RANGE).round(),
        education_level,
        car_make,
        zipcode,
        perturb(house_value, mean_house_value / 2, 1.5 * mean_house_value),
        perturb(house_years, *_HOUSE_YEARS_RANGE).round(),
        perturb(loan, *_LOAN_RANGE),
    )
    return np.column_stack(columns), y


def _evaluate_function(
    function: int,
    salary: Float64Array,
    commission: Float64Array,
    age: Array,
    education_level: Array,
    house_value: Float64Array,
    house_years: Array,
    loan: Float64Array,
) -> Array:
    """Return whether each applicant satisfies the condition of classification function number `function`."""
    age_group = np.digitize(age, _AGE_GROUP_BOUNDARIES)
    income = salary + commission

    def is_in_range(values: Array, lower_bounds: list[int], upper_bounds: list[int]) -> Array:
        """Test `values` against inclusive bounds, of which there is one per age group."""
        return (np.take(lower_bounds, age_group) <= values) & (values <= np.take(upper_bounds, age_group))

    def is_in_salary_range(amounts: Float64Array) -> Array:
        return is_in_range(amounts, [50, 75, 25], [100, 125, 75])

    education_in_range = is_in_range(education_level, [0, 1, 2], [1, 3, 4])
    match function:
        case 1:
            return age_group != 1
        case 2:
            return is_in_salary_range(salary)
        case 3:
            return education_in_range
        case 4:
            return np.where(
                education_in_range, is_in_range(salary, [25, 50, 50], [75, 100, 100]), is_in_salary_range(salary)
            )
        case 5:
            return np.where(
                is_in_salary_range(salary),
                is_in_range(loan, [100, 200, 300], [300, 400, 500]),
                is_in_range(loan, [200, 300, 100], [400, 500, 300]),
            )
        case 6:
            return is_in_salary_range(income)
        case 7:
            return 2 * income / 3 - loan / 5 > 20
        case 8:
            return 2 * income / 3 - 5 * education_level > 20
        case 9:
            return 2 * income / 3 - 5 * education_level - loan / 5 > 10
        case _:  # Function 10.
            equity = house_value * np.maximum(house_years - 20, 0)
            return 2 * income / 3 - 5 * education_level + equity / 50 > 10
